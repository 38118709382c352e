"""The backend "pslite" of torch.distributed. The ranks' side is in backend_*.py."""

import signal

import pytest

from psbench.processes import free_port


@pytest.fixture
def job_of(ranks):
    def describe(function, size=2, backend="pslite", **options):
        name = function if ":" in function else f"backend_ranks:{function}"
        return [rank | {"backend": backend} for rank in ranks.job(name, size, **options)]

    return describe


@pytest.mark.parametrize("van", ["shm", pytest.param("tcp", marks=pytest.mark.full)])
def test_results_are_those_of_gloo(ranks, job_of, van):
    job = job_of("backend_results:run_checks", 3, environment={"PSLITE_VAN": van})
    assert all("check_forked_loaders passed" in out for out in ranks.run(job, patience=180))


@pytest.mark.full
def test_the_compiler_leaves_the_backend_alone(ranks, job_of):
    ranks.run(job_of("is_compiled", 1))


def test_training_continues_after_join_has_thrown(ranks, job_of):
    ranks.run(job_of("trains_after_join_has_thrown"), patience=20)


# ---- Starting ----


@pytest.mark.parametrize(
    ("scheme", "backend", "size"), [("tcp", "cpu:pslite,cuda:pslite", 2), ("file", "pslite", 1)]
)
def test_it_starts_through_any_store(ranks, job_of, tmp_path, scheme, backend, size):
    method = f"tcp://127.0.0.1:{free_port()}" if scheme == "tcp" else f"file://{tmp_path}/store"
    job = [rank | {"method": method} for rank in job_of("summed", size, backend)]
    assert ranks.run(job) == [f"{backend} {2 * size - 1}\n"] * size


def test_it_starts_between_hosts(ranks, job_of, hosts):
    assert ranks.run(job_of("summed", hosts=[*hosts, hosts[1]])) == ["pslite 6\n"] * 3


def test_old_keys_in_the_store_do_no_harm(ranks, job_of, tmp_path):
    ranks.run(job_of("reuses_its_store", path=f"{tmp_path}/store"))


def test_a_new_token_stays_out_of_the_store(ranks, job_of, tmp_path):
    job = job_of("keeps_its_token_secret", path=f"{tmp_path}/store")
    for rank in job:
        (home := tmp_path / str(rank["rank"])).mkdir()
        rank["environment"]["HOME"] = str(home)
    ranks.run(job)


def test_the_store_cannot_replace_a_chosen_token(ranks, job_of, tmp_path):
    (token := tmp_path / "token").write_text("the token that the user has chosen")
    chosen = {"PSLITE_TOKEN_FILE": str(token)}
    ranks.run(job_of("distrusts_the_store", path=f"{tmp_path}/store", environment=chosen))


def test_pg_options_are_settings(ranks, job_of, tmp_path):
    ranks.run(job_of("takes_settings", path=f"{tmp_path}/store"))


def test_the_settings_of_another_job_are_left_to_it(ranks, job_of):
    other = {"DMLC_ROLE": "joint", "DMLC_NUM_SERVER": 2, "DMLC_NUM_WORKER": 2}
    other |= {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": free_port()}
    other |= {"PSLITE_EMBED_SCHEDULER": 1, "PSLITE_JOB_ID": "tables"}
    job = job_of("beside_another_job", environment=other)
    for rank in job:
        rank["environment"] |= {"PSLITE_RANK": 1 - rank["rank"], "PSLITE_PORT": free_port()}
    assert ranks.run(job) == ["", ""]


def test_a_subgroup_of_a_gloo_world_names_global_ranks(ranks, job_of):
    ranks.run(job_of("inside_gloo", 3, "gloo"))


# ---- Failing ----


def test_a_stalled_rank_is_named(ranks, job_of):
    ranks.run(job_of("stalls", 4))


def test_a_wait_that_times_out_can_be_repeated(ranks, job_of):
    ranks.run(job_of("waits_briefly"))


def test_different_collectives_are_an_error(ranks, job_of):
    ranks.run(job_of("disagrees"))


@pytest.mark.parametrize(
    ("victim", "how", "status"),
    [
        (2, "dies", -signal.SIGKILL),
        (1, "raises", 1),
        pytest.param(0, "dies", -signal.SIGKILL, marks=pytest.mark.full),
        pytest.param(1, "freezes", -signal.SIGKILL, marks=pytest.mark.full),
    ],
)
def test_a_lost_rank_is_named(ranks, job_of, victim, how, status):
    job = job_of("loses_a_rank", 3, victim=victim, how=how)
    statuses = [status if rank == victim else 0 for rank in range(3)]
    ranks.run(job, statuses, patience=20)


# ---- Ending ----


@pytest.mark.parametrize("how", ["with a future", "with destroy"])
def test_a_rank_may_end_with_operations_in_flight(ranks, job_of, how):
    expected = ["called back\n" if how == "with a future" else "", ""]
    assert ranks.run(job_of("ends", how=how), patience=20) == expected


def test_a_subgroup_works_after_rank_0_has_ended(ranks, job_of):
    ranks.run(job_of("outlives_rank_0", 3))


def test_ctrl_c_interrupts_a_wait(ranks, job_of):
    ranks.run(job_of("is_interrupted"))
