"""PyTorch, under a real torchrun."""

import re
import shutil

import pytest
from processes import ROOT, run

from psbench.processes import free_port


@pytest.fixture
def torchrun(installed):
    def launch(*arguments, workers=2, **settings):
        return run(
            *(installed / "python", "-m", "torch.distributed.run", f"--nproc-per-node={workers}"),
            *("--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments),
            GLOO_SOCKET_IFNAME="lo",
            **settings,
        )

    return launch


@pytest.mark.parametrize(
    ("workers", "settings"),
    [(2, {}), pytest.param(3, {"DMLC_NUM_SERVER": "2"}, marks=pytest.mark.full)],
)
def test_the_example_learns_what_it_learns_on_gloo(torchrun, workers, settings):
    example = ROOT / "examples/torch/digits.py"
    output = torchrun(example, "--epochs=3", "--compare", workers=workers, **settings)
    reports = re.findall(r"accuracy (\S+), parameters within (\S+) of", output)
    assert len(reports) == workers
    assert all(float(accuracy) > 0.8 and float(gap) < 1e-4 for accuracy, gap in reports)


def need_gpu(installed):
    ask = "import torch; print(torch.cuda.is_available())"
    if not (shutil.which("nvidia-smi") and "True" in run(installed / "python", "-c", ask)):
        pytest.skip("needs a GPU, and a PyTorch built for it")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_and_the_hook(installed, torchrun, device):
    if device == "cuda":
        need_gpu(installed)
    assert torchrun(ROOT / "tests/python/tensors.py", device).count("check_loss passed") == 2


def test_embedding_bags_on_a_gpu(installed, torchrun):
    need_gpu(installed)
    assert torchrun(ROOT / "tests/python/bags.py", "cuda").count("rounds_equal_ddp passed") == 2


@pytest.fixture(scope="session")
def extra_packages(installed):
    wanted = ROOT / "tests/python/requirements-full.txt"
    run(installed / "python", "-m", "pip", "install", "--quiet", "--no-compile", "-r", wanted)


def test_the_backend_on_a_gpu(installed, torchrun):
    need_gpu(installed)
    output = torchrun(ROOT / "tests/python/backend_results.py", "cuda", workers=3)
    assert output.count("check_forked_loaders passed") == 3


@pytest.mark.full
def test_fine_tuning_with_fsdp_follows_gloo(extra_packages, torchrun):
    def losses(backend):
        short = "--steps=2", "--batch=1", "--length=16", f"--backend={backend}"
        # Half of the time would otherwise go to page faults in new tensors.
        keep_memory = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 1 << 33}
        output = torchrun(ROOT / "examples/torch/finetune.py", *short, **keep_memory)
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    ours = losses("pslite")
    assert len(ours) == 2 and ours == pytest.approx(losses("gloo"), abs=1e-4)


@pytest.mark.full
def test_the_tests_that_ship_with_pytorch_pass(extra_packages, installed):
    # These are reserved for PyTorch's own backends. They test its name, gloo's wording, or NCCL.
    left_out = "accumulate_gradients|barrier_timeout|monitored_barrier|mixed_backend|op_err|cuda"
    suite = ROOT / "tests/python/pytorch_suite.py", "pslite", 3, f"^(?!.*({left_out}))"
    output = run(installed / "python", *suite, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    assert output.count(" passed\n") > 90 and " failed: " not in output, output


@pytest.mark.full
def test_the_benchmark_of_collectives_verifies_each(installed):
    small = "--size=100000", "--rounds=1", "--ranks=3"
    program = ROOT / "bench/torch/collectives.py"
    output = run(installed / "python", program, *small, GLOO_SOCKET_IFNAME="lo")
    assert len(re.findall(r" [\d.]+x$", output, re.MULTILINE)) == 10


@pytest.mark.full
def test_the_backend_starts_again_when_torchrun_restarts(torchrun, tmp_path):
    (script := tmp_path / "restarted.py").write_text(
        "import os, torch.distributed as dist, pslite.torch\n"
        "dist.init_process_group('pslite')\n"
        "dist.barrier()\n"
        "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' or dist.get_rank() == 0\n"
        "dist.barrier()\n"
        "print('done', flush=True)\n"
    )
    assert torchrun("--max-restarts=1", script).count("done") == 2


@pytest.mark.full
def test_the_benchmark_fills_its_table(installed):
    small = "--sizes=1,0.01", "--width=64", "--repeats=1", "--devices=cpu"
    output = run(installed / "python", ROOT / "bench/torch/against_gloo.py", *small)
    assert len(re.findall(r"\*\*[\d.]+x\*\*", output)) == 6


@pytest.mark.full
@pytest.mark.parametrize("kind", ["steps", "memory", "stall", "local", "rpc-tcp"])
def test_a_benchmark_of_tables_verifies_its_rows(installed, kind):
    is_ours = kind in ("steps", "memory", "stall")
    job = [installed / "pslite", "run", "--"] if is_ours else []
    program = ROOT / f"bench/torch/tables/with_{'pslite' if is_ours else 'torch'}.py"
    output = run(*job, installed / "python", program, kind, "--rows=20000", "--seconds=0.01")
    assert '"verified": true' in output
