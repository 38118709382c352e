#!/usr/bin/env python3
"""Checks the library's structure, from the object files of a build and the sources' includes.

Usage: check_structure.py BUILD_FOLDER. The build must not use link-time optimisation.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "src"
MAX_CYCLE = 4

# A folder may use only itself and the folders in earlier rows. Folders in one row are independent.
LAYERS = [
    ["base"],
    ["config"],
    ["net", "topology"],
    ["gpu", "gpu/cuda", "gpu/hip"],
    ["memory"],
    ["van"],
    [
        "van/fabric",
        "van/fabric/absent",
        "van/rails",
        "van/shm",
        "van/tcp",
        "van/verbs",
        "van/verbs/absent",
        "van/zmq",
    ],
    ["cluster"],
    ["transport/loop", "control/protocol"],
    ["transport/link", "control/scheduler"],
    ["transport/gpu", "control/client"],
    ["transport/message", "control/socket"],
    ["transport/peer", "control"],
    ["transport"],
    ["transport/client", "transport/server"],
    ["snapshot/format"],
    ["shards"],
    ["node"],
    ["snapshot/server"],
    ["kv"],
    ["snapshot"],
    ["reduce"],
    ["table", "embedding"],
    ["publishing"],
    ["collective"],
    ["communicator"],
    ["doctor"],
]
LEVELS = {folder: level for level, row in enumerate(LAYERS) for folder in row}

# These are clients of the public interface, so they read the messages of its failures.
ABOVE_THE_INTERFACE = {"snapshot", "table", "embedding", "collective", "communicator", "doctor"}
ABOVE_THE_INTERFACE |= {"publishing"}

Graph = dict[str, set[str]]


@dataclass
class Symbols:
    defined: set[str]
    used: set[str]


def read_objects(build: Path) -> dict[str, Symbols]:
    """Returns the symbols of each source file that the build compiled."""
    folder = build / "src/CMakeFiles/pslite_objects.dir"
    names = [str(source.relative_to(SOURCES)) for source in SOURCES.rglob("*.c")]
    objects = {name: Symbols(set(), set()) for name in names if (folder / f"{name}.o").exists()}
    if not objects:
        return {}
    # One call reads all files, because nm is slow to start: it loads each compiler's plugin.
    command = ["nm", "--extern-only", "--portability", "--print-file-name"]
    command += [f"{name}.o" for name in objects]
    for line in subprocess.check_output(command, cwd=folder, text=True).splitlines():
        file, symbol, kind = line.split()[:3]
        symbols = objects[file.removesuffix(".o:")]
        if kind == "U":
            symbols.used.add(symbol)
        elif kind not in "wv":
            symbols.defined.add(symbol)
    return objects


def find_calls(objects: dict[str, Symbols]) -> Graph:
    """Returns the files whose functions or variables each file uses."""
    home = {symbol: name for name, symbols in objects.items() for symbol in symbols.defined}
    return {
        name: {home[symbol] for symbol in symbols.used if symbol in home}
        for name, symbols in objects.items()
    }


def find_includes() -> Graph:
    return {
        str(path.relative_to(SOURCES)): {
            header
            for header in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
            if (SOURCES / header).exists()
        }
        for path in SOURCES.rglob("*.[ch]")
    }


def reachable_from(start: str, calls: Graph) -> set[str]:
    found, pending = {start}, [start]
    while pending:
        new = calls[pending.pop()] - found
        found |= new
        pending += new
    return found


def check_cycles(calls: Graph) -> Iterator[str]:
    reach = {name: reachable_from(name, calls) for name in calls}
    cycles = {frozenset(other for other in reach[name] if name in reach[other]) for name in calls}
    for cycle in cycles:
        if len(cycle) > MAX_CYCLE:
            yield f"{len(cycle)} files call each other in a cycle: {' '.join(sorted(cycle))}"


def folder_of(name: str) -> str:
    return str(Path(name).parent)


def may_use(name: str, other: str) -> bool:
    ours, theirs = folder_of(name), folder_of(other)
    families = {ours.split("/")[0], theirs.split("/")[0]}
    if (name, theirs) == ("van/rail_choice.c", "van/rails"):
        return True
    if ours == theirs or families == {"gpu"} or name == "van/table.c" or "/absent/" in name:
        return True
    return families != {"transport", "control"} and LEVELS.get(theirs, -1) < LEVELS[ours]


def check_layers(uses: Graph, verb: str) -> Iterator[str]:
    for name, others in uses.items():
        if folder_of(name) not in LEVELS:
            yield f"src/{folder_of(name)} is not among the layers in {Path(__file__).name}"
            continue
        for other in others:
            if not may_use(name, other):
                yield f"{name} {verb} {other}, which is not in a lower layer"


def check_failures(objects: dict[str, Symbols]) -> Iterator[str]:
    for name, symbols in objects.items():
        is_public = any(symbol.startswith("pslite_") for symbol in symbols.defined)
        if "thread_error" in symbols.used and not is_public:
            yield f"{name} has no public function, so it must not use thread_error"
        if "pslite_last_error" in symbols.used and folder_of(name) not in ABOVE_THE_INTERFACE:
            yield f"{name} calls pslite_last_error; pass a struct error instead"


def main(build: Path) -> int:
    objects = read_objects(build)
    if not objects:
        print(f"{build} holds none of the library's object files")
        return 1
    calls = find_calls(objects)
    problems = {
        *check_cycles(calls),
        *check_layers(calls, "calls"),
        *check_layers(find_includes(), "includes"),
        *check_failures(objects),
    }
    print("\n".join(sorted(problems)) or f"the structure of {len(objects)} files is in order")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
