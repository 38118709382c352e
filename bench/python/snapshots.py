"""Times saves and loads beside dd on the same disk. Run it under `pslite run -s 1 -w 1`.

Every write is synced, and every read starts with the file out of the page cache. `load` fills a
server that holds nothing, as after a restart. `reload` replaces values that the server holds. Each
figure is the best of its runs, because a virtual machine stalls on pages that it has not used yet.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import pslite

BATCH_BYTES = 4 << 20
COMMAND_APP = 1


def memory_kib(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def tell_memory(command: pslite.Command) -> None:
    """Answers with the present and the peak size, and starts a new peak."""
    command.reply(f"{memory_kib('VmRSS')} {memory_kib('VmHWM')}".encode())
    Path("/proc/self/clear_refs").write_text("5")


def seconds_of(work: Callable[[], object], *cold: Path) -> float:
    for path in cold:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class State:
    """A table's rows of 64 numbers with Adagrad's state, or a summing server's values of 4 KiB."""

    def __init__(self, node: pslite.Node, kind: str, size: int) -> None:
        self.width, record_size = (64, 512) if kind == "table" else (1024, 4096)
        self.count = size // record_size
        self.issuer = (
            node.table("items", dim=self.width, optimizer=pslite.Adagrad(lr=0.1))
            if kind == "table"
            else node.worker()
        )

    def fill(self) -> None:
        batch = BATCH_BYTES // (4 * self.width)
        values = np.random.default_rng(1).random((batch, self.width), np.float32)
        for first in range(0, self.count, batch):
            self.issuer.push(np.arange(first, first + batch), values).wait()

    def sample(self) -> list[float]:
        found: list[float] = self.issuer.pull(np.arange(0, self.count, 997)).wait().tolist()
        return found


def measure(node: pslite.Node, state: State, folder: Path, repeats: int) -> dict[str, object]:
    def memory() -> list[int]:
        return list(map(int, node.send_command(0, app=COMMAND_APP).wait()[0].body.split()))

    def dd(*words: str) -> None:
        subprocess.run(["dd", "bs=1M", "status=none", *words], check=True)

    empty, full, plain = folder / "empty", folder / "full", folder / "plain"
    node.save(empty).wait()
    state.fill()
    expected = state.sample()
    resident = memory()[0]
    times: dict[str, list[float]] = {}

    def time_as(name: str, work: Callable[[], object], *cold: Path) -> None:
        times.setdefault(name, []).append(seconds_of(work, *cold))

    for _ in range(repeats):
        time_as("save", lambda: node.save(full).wait())
        files = list(full.iterdir())
        size = sum(path.stat().st_size for path in files)
        count = f"count={size >> 20}"
        time_as("write", lambda: dd("if=/dev/zero", f"of={plain}", count, "conv=fsync"))  # noqa: B023
        time_as("reload", lambda: node.load(full).wait(), *files)
        node.load(empty).wait()
        time_as("load", lambda: node.load(full).wait(), *files)
        time_as("read", lambda: dd(f"if={plain}", "of=/dev/null"), plain)
        for path in (plain, *files):
            path.unlink()
    speed = {name: size / min(all_times) / 1e9 for name, all_times in times.items()}
    return {
        "van": node.peer(pslite.Role.SERVER, 0).van,
        "verified": state.sample() == expected,
        **{f"{name}_gb_per_s": figure for name, figure in speed.items()},
        "save_ratio": speed["save"] / speed["write"],
        "load_ratio": speed["load"] / speed["read"],
        "reload_ratio": speed["reload"] / speed["read"],
        "extra_percent": 100 * (memory()[1] - resident) * 1024 / size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("summing", "table"))
    parser.add_argument("folder", help="on the disk to measure")
    parser.add_argument("--mib", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with pslite.start() as node:
        if node.is_server:
            node.aggregate()
            node.serve_commands(tell_memory, COMMAND_APP)
        if node.is_worker:
            state = State(node, options.kind, options.mib << 20)
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                print(json.dumps(measure(node, state, Path(folder), options.repeats)))


if __name__ == "__main__":
    main()
