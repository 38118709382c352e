"""The README's example, which pushes to the summing server."""

import pytest


@pytest.mark.parametrize(
    ("job", "workers", "total"), [("", 1, "1.5"), ("-s 2 -w 3", 3, "4.5"), ("-j 2", 2, "3")]
)
def test_every_worker_pulls_the_total(pslite, build, job, workers, total):
    result = pslite("run", *job.split(), build / "bin/summing")
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [f"the total is {total}"] * workers
