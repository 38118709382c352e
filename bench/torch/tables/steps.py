"""The work that every subject of the table cases does: it pulls a batch of rows, and then pushes
their gradients to Adagrad. The subjects' results are checked against the same formula."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Returns the rows of the ids, and then applies the gradients to those rows.
Step: TypeAlias = Callable[[Array, Array], Array]

WIDTH = 64
BATCH = 16_384
LEARNING_RATE = 0.1
INITIAL_STD = 0.05
ZIPF_EXPONENT = 1.05
# The batches repeat after this many. By then the rare rows of a batch have left the cache.
BATCH_COUNT = 128
WARM_UP_STEPS = 10


def read_options(description: str | None, *kinds: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=0.5)
    return parser.parse_args()


def report(is_verified: bool, **figures: object) -> None:
    print(json.dumps({**figures, "verified": bool(is_verified)}), flush=True)


class Steps:
    """Runs and times steps on a table that has the ids from 0 to `rows` - 1."""

    def __init__(self, rows: int, read: Callable[[Array], Array]) -> None:
        random = np.random.default_rng(0)
        weights = np.arange(1, rows + 1) ** -ZIPF_EXPONENT
        ranks = random.choice(rows, (BATCH_COUNT, BATCH), p=weights / weights.sum())
        self._batches = random.permutation(rows)[ranks]
        self._gradients = random.standard_normal((BATCH, WIDTH), np.float32)
        self._read = read
        self._watched = np.unique(self._batches[:WARM_UP_STEPS, :20])
        self._initial = np.array(read(self._watched), np.float64)
        self._count = 0
        self._pulled: Array = np.empty(0)

    def _run(self, step: Step) -> None:
        self._pulled = step(self._batches[self._count % BATCH_COUNT], self._gradients)
        self._count += 1

    def milliseconds(self, step: Step, seconds: float) -> float:
        """Returns the mean time of a step."""
        for _ in range(WARM_UP_STEPS):
            self._run(step)
        first, began = self._count, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds or self._count == first:
            self._run(step)
        return 1e3 * elapsed / (self._count - first)

    def _are_correct(self) -> bool:
        """Repeats every step for the watched ids. Compares the last pull and the final rows."""
        rows, squares = self._initial.copy(), np.zeros_like(self._initial)
        for number in range(self._count):
            ids = self._batches[number % BATCH_COUNT]
            is_watched = np.isin(ids, self._watched)
            places = np.searchsorted(self._watched, ids[is_watched])
            last_pull = rows[places]
            sums = np.zeros_like(rows)
            np.add.at(sums, places, self._gradients[is_watched])
            squares += sums**2
            rows -= LEARNING_RATE * sums / (np.sqrt(squares) + 1e-10)
        pairs = (self._pulled[is_watched], last_pull), (self._read(self._watched), rows)
        return all(np.allclose(found, expected, rtol=0, atol=1e-3) for found, expected in pairs)

    def report(self, milliseconds: float, **details: object) -> None:
        distinct = np.unique(self._batches[0]).size
        report(self._are_correct(), ms=milliseconds, distinct_ids=distinct, **details)
