"""pslite.torch.EmbeddingBag does what PyTorch's bag does. The ranks' side is in bags.py."""

import re
from pathlib import Path

import pytest

ALONE, TOGETHER = (
    re.findall(r"^def check_(\w+)", part, re.MULTILINE)
    for part in Path(__file__).with_name("bags.py").read_text().split("All workers together")
)


@pytest.mark.parametrize("name", ALONE)
def test_one_worker(ranks, name):
    assert ranks.run(ranks.job("bags:run", 1, names=[name])) == [f"{name} passed\n"]


@pytest.mark.parametrize("name", TOGETHER)
def test_two_workers(ranks, name):
    assert ranks.run(ranks.job("bags:run", 2, names=[name])) == [f"{name} passed\n"] * 2


def test_backward_raises_if_its_round_cannot_complete(ranks):
    ranks.run(ranks.job("bags:one_rank_ends_early"))
