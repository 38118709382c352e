"""The example of a communicator."""


def test_rank_zero_prints_the_largest_rank(pslite, build):
    result = pslite("run", "-j", 4, build / "bin/collectives")
    assert result.returncode == 0, result.stderr
    assert result.stdout == "the largest rank is 3\n"
