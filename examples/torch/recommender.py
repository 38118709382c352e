"""Predicts ratings of movies. The embeddings of users and movies are tables on the servers, and
the rest of the model is under DistributedDataParallel. Each process is a worker and a server.

torchrun --nproc-per-node 2 examples/torch/recommender.py [ratings.csv]

Kill it at any time. The same command then resumes, with any number of processes.
"""

import argparse
import fcntl
import os
import shutil
import sys
import zlib
from pathlib import Path
from typing import Any

import movielens
import torch
import torch.distributed as dist
from movielens import Ratings
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pslite
import pslite.torch

WIDTH = 16


class Recommender(nn.Module):
    def __init__(self, node: pslite.Node, mean: float) -> None:
        super().__init__()

        def bag(name: str, seed: int) -> nn.Module:
            init, optimizer = pslite.Normal(std=0.1, seed=seed), pslite.Adagrad(lr=0.1)
            table = node.table(name, dim=WIDTH, init=init, optimizer=optimizer)
            return pslite.torch.EmbeddingBag(table, mode="sum", synchronous=True)

        self.users, self.movies = bag("users", 1), bag("movies", 2)
        self.dense = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        self.mean = mean

    def forward(self, batch: Ratings) -> Any:
        user, movie = self.users(batch.users[:, None]), self.movies(batch.movies[:, None])
        return self.mean + (user * movie).sum(1) + self.dense(torch.cat([user, movie], 1))[:, 0]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def claim(folder: Path) -> None:
    """Keeps other runs out of the folder until this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"another run still uses {folder}. End its workers, or give a new --checkpoint")


def save(node: pslite.Node, folder: Path, progress: dict[str, Any]) -> None:
    """The tables of each step get a new folder. One rename then switches to that folder and to the
    new dense part together, so a kill at any moment leaves a checkpoint whose parts match."""
    tables = folder / f"tables-{progress['step']}"
    node.save(tables).wait()
    with (folder / "dense.partial").open("wb") as file:
        torch.save(progress, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(folder / "dense.partial", folder / "dense.pt")
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
    for old in set(folder.glob("tables-[0-9]*")) - {tables}:
        shutil.rmtree(old)


@torch.no_grad()
def error_of(model: nn.Module, ratings: Ratings) -> float:
    """Returns the root of the mean squared error. Every rank takes a share of the ratings."""
    places = torch.arange(len(ratings.stars))[dist.get_rank() :: dist.get_world_size()]
    total = torch.zeros(())
    for batch in map(ratings.at, places.split(65_536)):
        total += (model(batch) - batch.stars).square().sum()
    dist.all_reduce(total)
    return float((total / len(ratings.stars)).sqrt())


def train(ratings: Ratings, options: argparse.Namespace) -> None:
    rank, ranks, folder = dist.get_rank(), dist.get_world_size(), options.checkpoint.absolute()
    if rank == 0:
        claim(folder)
    torch.manual_seed(0)
    order = torch.randperm(len(ratings.stars))
    held_out, known = ratings.at(order[: len(order) // 10]), ratings.at(order[len(order) // 10 :])
    mean = float(known.stars.mean())

    node = pslite.torch.start().node
    network = Recommender(node, mean)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    say(f"{ranks} workers, {node.count(pslite.Role.SERVER)} servers")

    run = [options.batch, *(zlib.crc32(column.numpy().data) for column in ratings)]
    done = 0
    if (folder / "dense.pt").exists():
        saved = torch.load(folder / "dense.pt")
        if saved["run"] != run:
            sys.exit(f"{folder} is from other ratings or another --batch. Give a new --checkpoint")
        done = saved["step"]
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        if rank == 0:
            node.load(folder / f"tables-{done}").wait()
        say(f"resumed after step {done} from {folder}")
    node.barrier()

    # The batches do not depend on the number of ranks, so any number makes the same steps.
    per_epoch = -(-len(known.stars) // options.batch)
    steps = options.epochs * per_epoch
    for step in range(done + 1, steps + 1):
        epoch, number = divmod(step - 1, per_epoch)
        if number == 0 or step == done + 1:
            shuffle = torch.Generator().manual_seed(epoch)
            batches = torch.randperm(len(known.stars), generator=shuffle).split(options.batch)
        batch = known.at(batches[number][rank::ranks])
        loss = (model(batch) - batch.stars).square().sum() * ranks / len(batches[number])
        optimizer.zero_grad()
        loss.backward()  # also updates the tables
        optimizer.step()
        # The next round needs rank 0, so no row changes while it saves.
        if rank == 0 and (step % options.save_every == 0 or step == steps):
            dense = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            save(node, folder, {"run": run, "step": step, **dense})
            say(f"step {step} of {steps}: loss {loss.item():.3f}, saved")
        if number == per_epoch - 1:
            say(f"epoch {epoch + 1}: error {error_of(network, held_out):.4f} on held-out ratings")

    naive = (held_out.stars - mean).square().mean().sqrt()
    say(f"final error {error_of(network, held_out):.4f}; predicting the mean gives {naive:.4f}")
    node.finish()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a recommender of movies.")
    parser.add_argument("ratings", nargs="?", type=Path, help="ratings.csv, ratings.dat or u.data")
    parser.add_argument("--checkpoint", type=Path, default=Path("recommender-checkpoint"))
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--batch", type=positive, default=1024, help="of all ranks together")
    parser.add_argument("--save-every", type=positive, default=50, metavar="STEPS")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error(f"start it with: torchrun --nproc-per-node 2 {sys.argv[0]}")

    dist.init_process_group("pslite")
    if options.ratings:
        say(f"reading {options.ratings}")
    try:
        ratings = movielens.read(options.ratings) if options.ratings else movielens.generate()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    source = f"from {options.ratings}" if options.ratings else "generated, since no file was given"
    say(f"{len(ratings.stars):,} ratings, {source}")
    train(ratings, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
