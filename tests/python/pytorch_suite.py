"""Runs the backend-independent tests that ship with PyTorch, and prints the outcome of each.

usage: pytorch_suite.py BACKEND RANKS [REGEX]

PyTorch's own runner starts new interpreters for each test. This one forks the ranks instead, from a
process that has imported PyTorch. PyTorch skips many tests by the name of the backend, so the
backend is entered in its lists of those that have DDP, subgroups and CUDA. The tests that
PyTorch reserves for its own backends run too, and are counted apart. On a host with GPUs, set
PYTORCH_NVML_BASED_CUDA_CHECK=1, so that the forked ranks can use them.
"""

import collections
import gc
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import pslite.torch  # noqa: F401 (registers the backend)

BACKEND, SIZE, PATTERN = sys.argv[1], int(sys.argv[2]), (*sys.argv[3:], "")[0]
PATIENCE = 120
RESERVED = re.compile("gloo|nccl|mpi", re.IGNORECASE)

os.environ.update(BACKEND=BACKEND, WORLD_SIZE=str(SIZE))
for feature in "gpu", "cuda", "ddp", "subgroup", "plugin":
    common_distributed.DistTestCases.backend_feature[feature].add(BACKEND)
# This would ask for eight ranks, but its tests need three.
if SIZE >= 3:
    common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test  # noqa: E402 (reads the above)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


def outcome_on_rank(name, rank, folder):
    test = Suite(name)
    test.rank, test.file_name = rank, f"{folder}/store"
    seconds = distributed_test.CUSTOM_PG_TIMEOUT.get(name, distributed_test.default_pg_timeout)
    dist.init_process_group(BACKEND, test.init_method, timedelta(seconds=seconds), SIZE, rank)
    test._barrier()
    common_utils.set_rng_seed(0)
    try:
        getattr(test, name)()
    except unittest.SkipTest as skip:
        return f"skipped: {skip}"
    except SystemExit as ending:
        skips = {skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()}
        return f"skipped: {skips[ending.code]}"
    test._barrier()
    dist.destroy_process_group()
    return "passed"


def run_rank(name, rank, folder):
    try:
        outcome = outcome_on_rank(name, rank, folder)
    except Exception as error:
        traceback.print_exc()
        outcome = f"failed: {type(error).__name__}: {str(error).strip().splitlines()[:1]}"
    Path(folder, f"{rank}.outcome").write_text(outcome)
    os._exit(outcome.startswith("failed"))


def needs_gpus(test):
    """Whether one of the test's decorators asks for GPUs. Knowing that saves a start."""
    decorator = test.__code__.co_qualname.partition(".")[0]
    is_wrapper = hasattr(test, "__wrapped__")
    return is_wrapper and (decorator.endswith("_gpu") or needs_gpus(test.__wrapped__))


def run(name):
    if not torch.cuda.device_count() and needs_gpus(getattr(Suite, name)):
        return "skipped: needs a GPU for each rank"
    common_distributed.initialize_temp_directories()
    distributed_test.INIT_METHOD = os.environ["INIT_METHOD"]
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(name, rank, folder)) for rank in range(SIZE)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + PATIENCE
        # After one rank has failed, the others may only wait for it.
        while {None} == {rank.exitcode for rank in ranks} - {0} and time.monotonic() < deadline:
            time.sleep(0.005)
        for rank in ranks:
            rank.kill()
            rank.join()
        outcomes = [path.read_text() for path in sorted(Path(folder).glob("*.outcome"))]
    common_distributed.cleanup_temp_dir()
    outcomes = [outcome for outcome in outcomes if outcome]
    outcomes += ["failed: a rank hung or crashed"] * (len(outcomes) < SIZE)
    return min(outcomes, key=lambda outcome: (outcome[0] != "f", outcome[0] != "s"))


def main():
    torch.set_num_threads(1)
    # These import much, which the ranks then need not do.
    torch.optim.SGD([torch.nn.Parameter()])
    importlib.import_module("torch._inductor.config")

    # The suite's barrier polls a folder, ten times a second unless it is told otherwise.
    quick = {"sleep": lambda seconds: time.sleep(0.005 if seconds == 0.1 else seconds)}
    distributed_test.time = SimpleNamespace(**(vars(time) | quick))
    gc.freeze()
    counts = collections.defaultdict(collections.Counter)
    for name in filter(re.compile(PATTERN).search, unittest.TestLoader().getTestCaseNames(Suite)):
        why = getattr(getattr(Suite, name), "__unittest_skip_why__", "")
        kind = "reserved" if RESERVED.search(why) else "general"
        outcome = f"skipped: {why}" if why and kind == "general" else run(name)
        counts[kind][outcome.partition(":")[0]] += 1
        print(kind, name, outcome, flush=True)
    for kind, count in counts.items():
        print(
            f"{kind}:",
            ", ".join(f"{count[each]} {each}" for each in ("passed", "failed", "skipped")),
        )


if __name__ == "__main__":
    main()
