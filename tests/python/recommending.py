"""What the ranks of the jobs in test_recommender.py do."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples/torch"))
import movielens
import recommender


def run(rank, arguments, fatal_step=None):
    """At `fatal_step`, rank 0 is killed after it has saved the tables, and before the rest."""
    save = torch.save

    def save_or_die(progress, file):
        if progress["step"] == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        save(progress, file)

    torch.save, sys.argv = save_or_die, ["recommender.py", *arguments]
    with mock.patch.multiple(dist, init_process_group=mock.Mock(), destroy_process_group=list):
        recommender.main()


def read(rank, paths):
    for path in paths:
        try:
            print("read", [column.tolist() for column in movielens.read(Path(path))])
        except ValueError as error:
            print(error)
