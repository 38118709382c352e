"""What the programs in this folder share. In each, one process writes a batch of values into the
memory of another and waits for the batch, again and again. It then prints a line of JSON."""

import argparse
import json
import multiprocessing
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A batch has one row for each value.
Batch: TypeAlias = NDArray[np.float32]

WARM_UP_SHARE = 0.25


class Options(NamedTuple):
    size: int
    values: int
    seconds: float

    def new_batch(self) -> Batch:
        return np.full((self.values, self.size // 4), -1, np.float32)


def read_options() -> Options:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--size", type=int, required=True, help="of a value, in bytes")
    parser.add_argument("--values", type=int, required=True, help="how many are in a batch")
    parser.add_argument("--seconds", type=float, required=True)
    return Options(**vars(parser.parse_args()))


def addresses_of(batch: Batch) -> list[int]:
    return [row.ctypes.data for row in batch]


def batches_per_second(write: Callable[[], object], seconds: float) -> float:
    began = now = time.perf_counter()
    count = 0
    while now - began < seconds:
        write()
        count += 1
        now = time.perf_counter()
    return count / (now - began)


def measure(
    options: Options, batch: Batch, write: Callable[[], object], read_back: Callable[[], Batch]
) -> None:
    """`write` sends `batch` and waits for it. `read_back` returns what the receiver holds."""
    batch[:] = 0
    batches_per_second(write, WARM_UP_SHARE * options.seconds)
    batch[:] = np.random.default_rng(0).random(batch.shape, np.float32)
    rate = options.values * batches_per_second(write, options.seconds)
    verified = np.array_equal(read_back(), batch)
    print(json.dumps({"ops_per_s": rate, "verified": verified}), flush=True)


def read_back(pipe: Connection) -> Batch:
    pipe.send("read")
    held: Batch = pipe.recv()
    return held


def answer_read_back(pipe: Connection, batch: Batch) -> None:
    """The receiver's side of read_back. It returns when the sender has ended."""
    pipe.recv()
    pipe.send(batch)
    pipe.recv()


Side: TypeAlias = Callable[[Options, Connection], None]


def run_pair(send: Side, receive: Side) -> None:
    """Runs `receive` in a child process, with a pipe to `send`. NIXL and Mooncake accept writes
    from anyone who can connect, so this refuses to run where another host could reach them."""
    options = read_options()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace that has only loopback, as bench/run does")
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    receiver = context.Process(target=receive, args=(options, theirs), daemon=True)
    receiver.start()
    theirs.close()
    send(options, ours)
    ours.send("end")
    receiver.join()
