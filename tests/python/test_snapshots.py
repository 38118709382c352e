"""Snapshots from Python, and as users' own tools see them. tests/snapshot has the failures."""

import json
import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from processes import ROOT
from safetensors.numpy import load_file
from shard_handler import LatestValues

KEYS = np.array([0, 1, 2, 3, 2**63, 2**64 - 1], np.uint64)
LENGTHS = [1, 2, 3, 1, 1, 1]
VALUES = np.arange(1, 10, dtype=np.float32)


def check(installed, folder):
    command = [installed / "pslite", "snapshot", folder]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)


def stored_values(folder, kind):
    """Reads a snapshot as docs/snapshots.md tells users to."""
    found = {}
    for path in Path(folder).glob(f"{kind}-*.safetensors"):
        tensors = load_file(path)
        values = np.split(tensors["values"], tensors["lengths"].cumsum()[:-1])
        found |= {int(key): row.tolist() for key, row in zip(tensors["keys"], values, strict=True)}
    return found


def test_one_call_moves_a_handler_and_a_summing_server_to_more_servers(start_job, tmp_path):
    def start(count):
        nodes = start_job(count)
        for node in nodes:
            node.aggregate(0)
            LatestValues().serve(node, 1)
        return nodes[-1], [nodes[-1].worker(app) for app in (0, 1)]

    node, workers = start(2)
    for worker in workers:
        worker.push(KEYS, VALUES, lengths=LENGTHS).wait()
    progress = []
    saving = node.save(tmp_path, progress=lambda *numbers: progress.append(numbers))
    for worker in workers:
        worker.push(KEYS, -VALUES, lengths=LENGTHS).wait()
    saving.wait()
    assert progress[-1][0] == progress[-1][1] > 0

    pieces = np.split(VALUES, np.cumsum(LENGTHS)[:-1])
    expected = {int(key): piece.tolist() for key, piece in zip(KEYS, pieces, strict=True)}
    assert stored_values(tmp_path, "summing") == stored_values(tmp_path, "handler") == expected

    node, workers = start(3)
    workers[1].push(99, VALUES).wait()
    loaded = threading.Event()
    node.load(tmp_path, callback=lambda _: loaded.set()).wait()
    assert loaded.wait(60)
    for worker in workers:
        assert worker.pull(KEYS).wait().tolist() == VALUES.tolist()
    with pytest.raises(RuntimeError, match="KeyError"):
        workers[1].pull(99).wait()


def test_shard_operations_that_are_missing_or_fail_are_named(pslite, start_job, tmp_path):
    class Faulty(LatestValues):
        def export_shards(self, shards):
            self.shards = shards
            yield KEYS, VALUES.astype(np.float64), LENGTHS

    (node,) = start_job()
    with pytest.raises(TypeError, match="export_shards, import_shards, drop_shards"):
        node.serve(print, shards=object())
    faulty = Faulty().serve(node)
    with pytest.raises(pslite.Error, match=r"export_shards failed: TypeError.*float64"):
        node.save(tmp_path).wait()
    with pytest.raises(pslite.Error, match="has ended"):
        faulty.shards.contains(KEYS)
    node.serve(print, 1)
    with pytest.raises(pslite.Error, match="application 1 lacks the shard operations"):
        node.save(tmp_path).wait()
    assert not list(tmp_path.iterdir())


def test_an_export_that_returns_its_piece_is_told_to_yield(pslite, start_job, tmp_path):
    class Returning(LatestValues):
        def export_shards(self, shards):
            return self.keys, VALUES[: len(self.keys)]

    (node,) = start_job()
    handler = Returning().serve(node)
    for handler.keys in (KEYS, KEYS[:1], [1, 2], [1, 2, 3, 4]):
        with pytest.raises(pslite.Error, match="Write `yield keys, values`"):
            node.save(tmp_path).wait()


def test_paths_are_the_workers_and_may_have_any_bytes(job, installed, tmp_path, monkeypatch):
    node = job.start(1)
    node.worker().push(KEYS, VALUES, lengths=LENGTHS).wait()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for path in ("a b/'c\"", b"\xff\n", Path("~/d"), "./~e/"):
        node.save(path).wait()
        node.load(path).wait()
        assert check(installed, path).returncode == 0
    assert sorted(os.listdir(b".")) == [b"a b", b"home", b"~e", b"\xff\n"]


def test_a_url_is_refused_as_a_path(pslite, installed, start_job, tmp_path, monkeypatch):
    (node,) = start_job()
    node.aggregate()
    monkeypatch.chdir(tmp_path)
    for url in ("s3://bucket/x", Path("gs://bucket/x"), "file:///x"):
        for call in (node.save, node.load, node.load_own_shards):
            with pytest.raises(pslite.Error, match="is a URL"):
                call(url).wait()
        assert "is a URL" in check(installed, url).stderr
    assert not os.listdir()
    for path in ("./s3://bucket", "12:/x", "run:1/x"):
        node.save(path).wait()


def test_a_key_that_is_exported_twice_is_imported_twice(start_job, tmp_path):
    class Repeating(LatestValues):
        def export_shards(self, shards):
            yield [7, 7], VALUES[:2]

        def import_shards(self, keys, values, lengths):
            imported.extend(zip(keys.tolist(), values.tolist(), strict=True))

    imported = []
    (node,) = start_job()
    Repeating().serve(node)
    node.save(tmp_path).wait()
    node.load(tmp_path).wait()
    assert imported == [(7, 1), (7, 2)]


def test_a_save_says_how_to_accept_the_loss_of_an_unused_application(
    pslite, job, installed, tmp_path
):
    node = job.start(1, PSLITE_REJOIN_TIMEOUT=60)
    table = node.table("items", dim=1)
    job.restart(0, command=[installed / "pslite", "serve"])
    table.accept_loss().wait()
    table.save(tmp_path).wait()
    with pytest.raises(pslite.Error, match=r"node\.worker\(0\)\.accept_loss\(\)"):
        node.save(tmp_path).wait()
    node.worker(0).accept_loss()
    node.save(tmp_path).wait()


def test_a_replacement_loads_its_shards_before_it_serves(job, installed, tmp_path):
    node = job.start(2, PSLITE_REJOIN_TIMEOUT=60)
    worker, keys = node.worker(), np.arange(9)
    worker.push(keys, VALUES).wait()
    node.save(tmp_path).wait()
    job.restart(1, command=[installed / "pslite", "serve", "--load", tmp_path])
    assert worker.pull(keys).wait().tolist() == VALUES.tolist()
    node.save(tmp_path).wait()


def test_a_replaced_handler_can_accept_its_loss_and_be_saved(job, installed, tmp_path):
    code = f"""import sys; sys.path.append({str(Path(__file__).parent)!r})
import pslite, shard_handler
with pslite.start() as node:
    shard_handler.LatestValues().serve(node, 1, accept_loss=True)"""
    node = job.start(1, PSLITE_REJOIN_TIMEOUT=60)
    job.restart(0, command=[installed / "python", "-c", code])
    node.save(tmp_path, app=1).wait()


def test_the_command_describes_a_snapshot_and_names_a_damaged_file(installed, start_job, tmp_path):
    (node,) = start_job()
    node.aggregate(7, rule="assign")
    node.worker(7).push(KEYS, VALUES, lengths=LENGTHS).wait()
    node.save(tmp_path).wait()
    whole = check(installed, tmp_path)
    assert whole.returncode == 0
    for words in ("version 1", "application 7", "rule=assign", "6 keys in 1 file", "is whole"):
        assert words in whole.stdout

    manifest = tmp_path / "manifest.json"
    resaved = json.dumps(json.loads(manifest.read_text()), indent="\t", sort_keys=True)
    manifest.write_text(resaved, "utf-8-sig", newline="\r\n")
    assert sorted(check(installed, tmp_path).stdout.split()) == sorted(whole.stdout.split())

    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    damaged = check(installed, tmp_path)
    assert damaged.returncode == 1
    assert path.name in damaged.stderr

    manifest.write_text(resaved, "utf-16")
    assert "UTF-8" in check(installed, tmp_path).stderr


def test_two_tables_share_a_folder(pslite, start_job, tmp_path):
    (node,) = start_job()
    node.aggregate()
    tables = [node.table(name, dim=2, optimizer=pslite.SGD(lr=1)) for name in ("a/b", "a_b")]
    for number, table in enumerate(tables, 1):
        table.fill([-5], np.full((1, 2), number, np.float32)).wait()
    for saving in [table.save(tmp_path) for table in tables]:
        saving.wait()
    for number, table in enumerate(tables, 1):
        table.delete([-5]).wait()
        table.load(tmp_path).wait()
        assert table.pull([-5]).wait().tolist() == [[number, number]]


def test_the_kept_snapshot_of_version_1_loads(pslite, installed, start_job):
    """Every release must pass this with these files. Never save them again."""
    folder = ROOT / "tests/snapshot/version-1"
    assert check(installed, folder).returncode == 0
    nodes = start_job(3, PSLITE_THREADS=2)
    for node in nodes:
        node.aggregate(0)
        node.aggregate(1, dtype="float64", rule="average")
        LatestValues().serve(node, 2)
    node = nodes[0]
    node.load(folder).wait()
    for app in (0, 2):
        assert node.worker(app).pull(KEYS).wait().tolist() == VALUES.tolist()
    # Key 1 had the pushes 2**60 and 1, whose sum is no float64.
    means = node.worker(1, dtype="float64", placement="range")
    assert means.push_pull(1, np.array([-(2.0**60)])).wait().tolist() == [1 / 3]

    # Each row had two steps of the gradient (1, -2), from zeros.
    ids, gradients = np.array([-1, 0, 1, 2**62]), np.tile(np.float32([1, -2]), (4, 1))
    adagrad = node.table("adagrad", dim=2, init=pslite.Zeros(), optimizer=pslite.Adagrad(lr=0.5))
    adam = node.table("adam", dim=2, init=pslite.Zeros(), optimizer=pslite.Adam(lr=0.5))
    for table, moved in ((adagrad, 1 + 2**-0.5 + 3**-0.5), (adam, 3)):
        assert table.count().wait() == 4
        table.push(ids, gradients).wait()
        assert np.allclose(table.pull(ids).wait(), [-moved / 2, moved / 2], atol=1e-4)
    files = [load_file(path) for path in folder.glob("table-adagrad-*")]
    assert sorted(np.concatenate([file["ids"] for file in files])) == ids.tolist()
    assert np.concatenate([file["sum"] for file in files]).tolist() == [[2, 8]] * 4
