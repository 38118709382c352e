"""The example examples/torch/recommender.py. The ranks' side is in recommending.py."""

import os
import re
import signal
from pathlib import Path

import pytest
from processes import ROOT

from psbench.processes import free_port

RATINGS = [(1 + i // 3, 100_000 + 7 * i, 1 + i % 8 / 2) for i in range(12)]


def lines(form):
    return "".join(form.format(*rating) for rating in RATINGS)


def errors(output):
    """Returns the final error, and the error of predicting the mean."""
    found = re.search(r"final error (\S+); predicting the mean gives (\S+)", output)
    assert found, output
    return float(found[1]), float(found[2])


@pytest.fixture
def recommend(ranks, tmp_path):
    def run(size, folder, *more, statuses=None, **options):
        arguments = [f"--checkpoint={tmp_path / folder}", "--epochs=2", "--save-every=20", *more]
        job = ranks.job("recommending:run", size, arguments=arguments, **options)
        return ranks.run([{**rank, "backend": "pslite"} for rank in job], statuses)[0]

    return run


def test_a_killed_run_resumes_on_three_servers_to_the_same_quality(recommend, tmp_path):
    whole = recommend(2, "whole")
    assert "generated, since no file was given" in whole and "2 servers" in whole
    error, naive = errors(whole)
    assert error < 0.6 * naive

    recommend(2, "killed", fatal_step=80, statuses=[-signal.SIGKILL, 1])
    assert {"tables-60", "tables-80"} < set(os.listdir(tmp_path / "killed"))
    resumed = recommend(3, "killed")
    assert "resumed after step 60" in resumed and "3 servers" in resumed
    assert errors(resumed)[0] == pytest.approx(error, abs=2e-4)
    assert len(list(tmp_path.glob("killed/tables-*"))) == 1


def test_a_checkpoint_of_other_ratings_is_refused(recommend, tmp_path):
    path = tmp_path / "u.data"
    path.write_text(lines("{}\t{}\t{}\t0\n"))
    assert f"12 ratings, from {path}" in recommend(2, "saved", str(path), "--batch=5")
    assert "is from other ratings" in recommend(1, "saved", "--batch=5", statuses=[1])


def test_the_usual_formats_are_read_and_a_bad_line_is_named(ranks, tmp_path):
    header, plain = "userId,movieId,rating,timestamp\n", lines("{},{},{},9\n")
    good = [
        header + plain,
        lines("{}::{}::{}::9\n"),
        lines("{}\t{}\t{}\t9\n") + "\n",
        "\ufeff" + (header + plain).replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        ",Rating,item_id,user_id\n" + lines('0,"{2}",{1}.0,{0}\n'),
    ]
    bad = {
        header + plain + "\n1,2,nan,9\n": "line 15: expected",
        header + "1,2,4,5,9\n" + plain: "line 2: 5 columns, but 4 above",
        "movieId,title,genres\n": "line 1: .*A header must name",
        "PK\3\4\0\0": "not text",
        header: "has 0 ratings",
    }
    paths = [tmp_path / str(number) for number in range(len(good) + len(bad))]
    for path, text in zip(paths, [*good, *bad], strict=True):
        path.write_bytes(text.encode())
    (output,) = ranks.run(ranks.job("recommending:read", 1, paths=list(map(str, paths))))
    columns = re.escape(str([list(column) for column in zip(*RATINGS, strict=True)]))
    expected = [columns] * len(good) + list(bad.values())
    for pattern, line in zip(expected, output.splitlines(), strict=True):
        assert re.search(pattern, line), line


@pytest.mark.full
def test_torchrun_is_killed_and_started_again(script, recommend):
    def torchrun(size):
        arguments = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1"]
        arguments += [f"--master-port={free_port()}", str(ROOT / "examples/torch/recommender.py")]
        arguments += ["--epochs=6", "--save-every=5"]
        code = f"from torch.distributed.run import main\nmain({arguments!r})"
        return script(code)

    first = torchrun(2)
    first.expect("step 30 ")
    workers = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
    for process in [first.pid, *map(int, workers)]:
        os.kill(process, signal.SIGKILL)
    resumed = torchrun(3).end()
    assert 30 <= int(re.search(r"resumed after step (\d+)", resumed)[1]) < 300
    whole = recommend(2, "whole", "--epochs=6")
    assert errors(resumed)[0] == pytest.approx(errors(whole)[0], abs=1e-3)
