"""Measures a table on one server: the time of a step, the memory of a row, or the longest stall
while the table grows. Start it with `pslite run -s 1 -w 1 -- python with_pslite.py KIND`."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import steps
from steps import BATCH, WIDTH, Array

import pslite

RESIDENT_BYTES = 1  # the number of the command that asks a server for them
COMMAND_APP = 1
ROW_BYTES = 2 * WIDTH * 4  # the values, and Adagrad's sums
ONES = np.ones((BATCH, WIDTH), np.float32)


def batches(first: int, end: int) -> Iterator[Array]:
    return (np.arange(start, min(start + BATCH, end)) for start in range(first, end, BATCH))


def scattered(numbers: Array) -> Array:
    """Maps the numbers one to one to ids from the whole 64-bit range."""
    return numbers.astype(np.uint64) * np.uint64(0xD6E8FEB86659FD93)


def measure_steps(table: pslite.Table, rows: int, seconds: float, van: str) -> None:
    def step(ids: Array, gradients: Array) -> Array:
        pulled: Array = table.pull(ids).wait()
        table.push(ids, gradients).wait()
        return pulled

    for ids in batches(0, rows):
        table.pull(ids).wait()
    work = steps.Steps(rows, lambda ids: table.pull(ids).wait())
    work.report(work.milliseconds(step, seconds), van=van)


class Growth:
    """Adds rows to a table. Each is pulled and pushed once, so that all of its memory is used."""

    def __init__(self, table: pslite.Table) -> None:
        self.table = table
        self.rows = 0
        self.request_seconds: list[float] = []
        self._samples: list[tuple[int, Array]] = []

    def grow_to(self, rows: int) -> None:
        out = np.empty_like(ONES)
        for ids in map(scattered, batches(self.rows, rows)):
            began = time.perf_counter()
            self.table.pull(ids, out[: ids.size]).wait()
            pulled = time.perf_counter()
            self.table.push(ids, ONES[: ids.size]).wait()
            self.request_seconds += pulled - began, time.perf_counter() - pulled
            self._samples.append((int(ids[0]), out[0].copy()))
        self.rows = rows

    def is_correct(self) -> bool:
        """Adagrad's first step moves each value by the learning rate."""
        ids, first_rows = zip(*self._samples, strict=True)
        found = self.table.pull(np.array(ids, np.uint64), create=False).wait()
        expected = np.array(first_rows) - steps.LEARNING_RATE
        return self.table.count().wait() == self.rows and np.allclose(found, expected, atol=1e-6)


def measure_memory(node: pslite.Node, table: pslite.Table, rows: int, van: str) -> None:
    """An index is emptiest just after it has grown, so this also finds the worst size up to twice
    `rows`. The first batches are left out, because they also touch the transport's buffers."""

    def resident_bytes() -> int:
        return int(node.send_command(RESIDENT_BYTES, app=COMMAND_APP).wait()[0].body)

    growth = Growth(table)
    growth.grow_to(rows // 20)
    first_rows, first_bytes = growth.rows, resident_bytes()
    extra = []
    for size in np.linspace(rows, 2 * rows, 33, dtype=int).tolist():
        growth.grow_to(size)
        extra.append((resident_bytes() - first_bytes) / (size - first_rows) - ROW_BYTES)
    steps.report(growth.is_correct(), van=van, extra_bytes=extra[0], worst_extra_bytes=max(extra))


def measure_stall(table: pslite.Table, rows: int, van: str) -> None:
    """The time of a request includes the making of its own rows, so no stall can be longer."""
    growth = Growth(table)
    growth.grow_to(rows)
    times = 1e3 * np.array(growth.request_seconds)
    steps.report(growth.is_correct(), van=van, longest_ms=times.max(), mean_ms=times.mean())


def tell_resident_bytes(command: pslite.Command) -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    command.reply(b"%d" % (pages * os.sysconf("SC_PAGE_SIZE")))


def main() -> None:
    options = steps.read_options(__doc__, "steps", "memory", "stall")
    with pslite.start() as node:
        if node.is_server:
            node.aggregate()
            node.serve_commands(tell_resident_bytes, COMMAND_APP)
            return
        table = node.table(
            "items",
            dim=WIDTH,
            init=pslite.Normal(std=steps.INITIAL_STD, seed=1),
            optimizer=pslite.Adagrad(lr=steps.LEARNING_RATE),
        )
        table.count().wait()
        van = str(node.peer(pslite.Role.SERVER, 0).van)
        if options.kind == "steps":
            measure_steps(table, options.rows, options.seconds, van)
        elif options.kind == "memory":
            measure_memory(node, table, options.rows, van)
        else:
            measure_stall(table, options.rows, van)


if __name__ == "__main__":
    main()
