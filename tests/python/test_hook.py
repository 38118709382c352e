"""What works on gloo works with the hook. The ranks' side is in ranks.py."""

import re

import pytest

TRAININGS = {
    "join": {"divide": True},
    "join_by_active_ranks": {"divide": False},
    "join_by_active_ranks_without_attach": {"divide": False, "direct": True},
    "join_by_active_ranks_with_views": {"divide": False, "gradient_as_bucket_view": True},
    "no_sync": {"accumulate": True, "divide": False},
    "unused_parameters": {"unused": True, "find_unused_parameters": True, "divide": False},
    "static_graph": {"static_graph": True, "unused": True},
    "sparse_gradients": {"sparse": True},
}


@pytest.mark.parametrize("name", TRAININGS)
def test_training_ends_with_the_parameters_that_gloo_gives(ranks, name):
    assert ranks.run(ranks.job("matches_gloo", 3, **TRAININGS[name])) == [""] * 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_average_of_huge_gradients_is_finite(ranks, dtype):
    ranks.run(ranks.job("huge_gradients", dtype=dtype))


def test_the_only_active_rank_gets_its_own_gradients_back(ranks):
    ranks.run(ranks.job("extreme_gradients_under_join", 3))


@pytest.mark.parametrize("joined", [False, True])
def test_a_collective_may_follow_the_last_bucket(ranks, joined):
    ranks.run(ranks.job("collective_after_the_last_bucket", joined=joined))


@pytest.mark.parametrize("sparse", [False, True])
def test_ranks_may_use_the_models_of_two_groups_in_either_order(ranks, sparse):
    ranks.run(ranks.job("models_in_either_order", sparse=sparse))


@pytest.mark.parametrize("direct", [False, True])
def test_a_model_with_the_hook_can_be_copied_and_saved(ranks, direct):
    ranks.run(ranks.job("copies", direct=direct))


@pytest.mark.parametrize(
    ("size", "absent", "freezes"),
    [
        (3, 1, False),
        pytest.param(2, 0, False, marks=pytest.mark.full),
        pytest.param(3, 2, True, marks=pytest.mark.full),
        pytest.param(2, 0, True, marks=pytest.mark.full),
    ],
)
def test_a_rank_that_skips_a_step_is_named_at_the_timeout(ranks, tmp_path, size, absent, freezes):
    job = ranks.job("skipped_step", size, absent=absent, freezes=freezes, folder=str(tmp_path))
    outputs = ranks.run(job)
    del outputs[absent]
    for output in outputs:
        (message,) = re.findall("TIMED_OUT .*timeout of 3 s.*", output)
        assert set(re.findall(r"rank (\d)", message)) == {str(absent)}


@pytest.mark.full
def test_a_rank_may_pause_for_as_long_as_the_groups_timeout(ranks):
    assert ranks.run(ranks.job("long_pause", seconds=70), patience=180) == ["", ""]


def test_a_bucket_completes_on_its_own_gpu(ranks):
    ranks.run(ranks.job("selects_the_gpu", 1))


def test_ranks_with_only_nccl_meet_on_their_own_gpus(ranks):
    ranks.run(ranks.job("meets_on_its_own_gpu"))


@pytest.mark.parametrize("abruptly", [False, True])
def test_a_rank_that_ends_first_leaves_the_others_their_last_step(ranks, hosts, abruptly):
    hosts[0].throttle("100mbit")
    one_server = {"DMLC_NUM_SERVER": 1}  # so that rank 0 has its averages long before rank 1
    outputs = ranks.run(
        ranks.job("last_step", hosts=hosts, environment=one_server, abruptly=abruptly)
    )
    assert abruptly or outputs == ["", ""]


@pytest.mark.parametrize(
    ("alone", "patience"),
    [([0], 0.5), ([1, 2], 0.5), pytest.param([0], None, marks=pytest.mark.full)],
)
def test_a_rank_that_works_alone_after_training_hears_of_no_loss(ranks, tmp_path, alone, patience):
    job = ranks.job("works_alone", 3, alone=alone, patience=patience, folder=str(tmp_path))
    assert ranks.run(job, patience=120) == [""] * 3


def test_the_hook_works_without_the_names_that_old_pytorch_lacks(ranks):
    ranks.run(ranks.job("on_old_pytorch"))
