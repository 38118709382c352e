"""Embedding tables. table_checks.py compares them with PyTorch."""

import re

import numpy as np
import pytest
from processes import PATIENCE, ROOT, run
from safetensors.numpy import load_file


@pytest.fixture
def nodes(start_job):
    def start(count=2, **settings):
        started = start_job(count, **settings)
        for node in started:
            node.aggregate()
        return started

    return start


def test_tables_learn_what_pytorch_learns(installed):
    checks, path = ROOT / "tests/python/table_checks.py", f"{ROOT}/tests:{ROOT}/bench"
    assert "all checks passed" in run(installed / "python", checks, PYTHONPATH=path)


def test_ids_may_have_any_shape_sign_and_integer_dtype(pslite, nodes):
    table = nodes()[0].table("items", dim=3, init=pslite.Normal(std=0.05, seed=1))
    rows = table.pull([5, -1, 2**63, 0]).wait()
    assert rows.shape == (4, 3)
    assert rows.dtype == np.float32
    assert len(np.unique(rows)) == 12
    assert np.array_equal(table.pull(2**64 - 1).wait(), rows[1])
    assert np.array_equal(table.pull(np.int64(-(2**63))).wait(), rows[2])
    for dtype in "int8", "int32", ">i8":
        ids = np.array([[5, 9, -1], [0, 9, 5]], dtype)[:, ::2]
        assert np.array_equal(table.pull(ids).wait(), rows[[[0, 1], [3, 0]]])
    assert table.pull([]).wait().shape == (0, 3)
    assert table.ids().wait().tolist() == [-(2**63), -1, 0, 5]
    assert table.ids("uint64").wait().tolist() == [0, 5, 2**63, 2**64 - 1]
    for wrong, error in ([1.5], TypeError), (np.ones(2), TypeError), ([2**64], ValueError):
        with pytest.raises(error, match="`ids`"):
            table.pull(wrong)


def test_rows_are_filled_counted_and_deleted(pslite, nodes):
    first, second = (
        node.table("items", dim=2, init=pslite.Zeros(), optimizer=pslite.SGD(lr=1))
        for node in nodes()
    )
    assert first.ids().wait().size == 0
    rows = np.arange(200, dtype=np.float32).reshape(100, 2)
    first.fill(None, rows).wait()
    assert np.array_equal(second.pull(range(100)).wait(), rows)
    assert not second.pull([100], create=False).wait().any()
    counts = []
    ticket = second.delete([3, 3, 100], callback=lambda done: counts.append(done.wait()))
    assert ticket.wait() == 1
    assert first.count().wait() == 99
    first.push([7], np.ones(2, np.float32))
    first.lr = 0.5
    first.push([7], np.ones((1, 2), np.float32))
    assert first.pull(7).wait().tolist() == [12.5, 13.5]
    assert (first.lr, second.lr) == (0.5, 1)
    rounds = [first.push_round([], None), second.push_round(7, rows[0])]
    for ticket in rounds:
        with pytest.raises(pslite.Error, match=r"learning rate (0.5|1), but worker . has (1|0.5)"):
            ticket.wait(PATIENCE)
    assert counts == [1]


def test_the_default_seed_comes_from_the_name(pslite, nodes):
    (node,) = nodes(1)

    def first_row(name, **seed):
        return node.table(name, dim=4, init=pslite.Uniform(-1, 1, **seed)).pull(1).wait().tolist()

    assert first_row("users") != first_row("items")
    assert first_row("a", seed=0) == first_row("b", seed=0) != first_row("c", seed=1)


def test_a_mismatch_names_both_sides(pslite, nodes):
    first, second = nodes()
    table = first.table("items", dim=4, optimizer=pslite.Adagrad(lr=0.1))
    with pytest.raises(pslite.Error, match=r"(?s)items.*dim=4.*Adagrad\(lr=0.1.*dim=8.*Adam"):
        second.table("items", dim=8, optimizer=pslite.Adam())
    with pytest.raises(ValueError, match=r"\(2, 8\), but table 'items' has rows of width 4"):
        table.push([1, 2, 3, 4], np.ones((2, 8), np.float32))
    with pytest.raises(ValueError, match=r"\(2, 4\), but 3 ids need \(3, 4\)"):
        table.pull([1, 2, 3], np.ones((2, 4), np.float32))
    with pytest.raises(TypeError, match="dtype float64, but table 'items' has float32"):
        table.push([1], np.ones((1, 4)))
    with pytest.raises(TypeError, match="`optimizer`"):
        first.table("other", dim=4, optimizer="adam")
    with pytest.raises(pslite.Error, match="`lr` is -1"):
        table.lr = -1
    assert second.table("items", dim=4, optimizer=pslite.Adagrad(lr=0.1)).count().wait() == 0


def test_a_wrong_argument_of_a_declaration_is_named(pslite, nodes):
    (node,) = nodes(1)
    for wrong, words in (
        ({"name": 7}, "`name` is 7"),
        ({"dim": 4.0}, "`dim` is 4.0, but must be an int"),
        ({"dim": 2**70}, "`dim` must be from 1"),
        ({"expire_after": 1e6}, "`expire_after` is 1000000.0, but must be an int"),
        ({"expire_after": 0}, "at least 1. Give None"),
        ({"init": pslite.Normal(seed=1.0)}, "`seed` is 1.0"),
        ({"init": pslite.Uniform(high=None)}, "`high` is None"),
        ({"optimizer": pslite.Adagrad(lr="1e-3")}, "`lr` is '1e-3'"),
        ({"optimizer": pslite.Adam(betas=0.9)}, "`betas` is 0.9"),
    ):
        with pytest.raises((TypeError, ValueError, pslite.Error), match=words):
            node.table(**{"name": "items", "dim": 4, **wrong})


def test_a_save_follows_earlier_calls_and_precedes_later_rounds(pslite, nodes, tmp_path):
    options = {"dim": 2, "init": pslite.Zeros(), "optimizer": pslite.Adagrad(lr=1)}
    first, second = (node.table("items", **options) for node in nodes())
    ids = np.arange(-100_000, 100_000)
    ones = np.ones((ids.size, 2), np.float32)
    first.push(ids, ones)
    saving = first.save(tmp_path)
    later = [table.push_round(ids + 5, ones) for table in (first, second)]
    for ticket in saving, *later:
        ticket.wait(PATIENCE)
    files = [load_file(path) for path in tmp_path.glob("*.safetensors")]
    assert np.array_equal(np.sort(np.concatenate([file["ids"] for file in files])), ids)
    assert all((file["rows"] == -1).all() and (file["sum"] == 1).all() for file in files)
    second.push(ids, ones)
    second.load(tmp_path).wait()
    assert np.array_equal(first.ids().wait(), ids)
    assert (first.pull(ids).wait() == -1).all()


def test_a_call_that_follows_a_load_is_not_lost(pslite, nodes, tmp_path):
    table = nodes()[0].table("items", dim=1, init=pslite.Zeros(), optimizer=pslite.SGD(lr=1))
    one = np.ones(1, np.float32)
    table.push(7, one)
    table.save(tmp_path).wait()
    table.push(7, 5 * one)
    loading = table.load(tmp_path, progress=lambda *_: table.count())
    table.push(7, one)
    loading.wait(PATIENCE)
    assert table.pull(7).wait() == -2
    failing = table.load(tmp_path / "absent")
    assert table.pull(7).wait() == -2
    with pytest.raises(pslite.Error, match="absent"):
        failing.wait()


def test_the_manuals_program_prints_what_it_says(installed, tmp_path):
    page = (ROOT / "docs/tables.md").read_text()
    code, arguments, printed = re.search(
        r"(?s)```python\n(.*?)```\n\n```\n\$ pslite (.*?) python items.py\n(.*?)```", page
    ).groups()
    (tmp_path / "items.py").write_text(code)
    command = installed / "pslite", *arguments.split(), installed / "python", "items.py"
    assert run(*command, cwd=tmp_path) == printed
