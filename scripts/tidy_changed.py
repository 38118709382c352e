"""Runs clang-tidy on each source of a compilation database, unless it has passed unchanged before.

usage: tidy_changed.py DATABASE_FOLDER

A pass leaves an empty file in the user's cache, which all checkouts share. Its name is a hash of
clang-tidy's version and settings, the source's command, and each file that the source includes.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pslite/clang-tidy"
NOISE = re.compile(r"^\d+ warnings?( and \d+ errors?)? generated.*\n", re.MULTILINE)


def find_inputs(database: Path) -> dict[Path, list[Path]]:
    """The files that compiling each source reads. Leaves out sources whose scan fails."""
    scanner = Path(shutil.which("clang-tidy") or "").resolve().with_name("clang-scan-deps")
    if not scanner.exists():
        return {}
    command = [str(scanner), "--mode=preprocess", f"--compilation-database={database}"]
    rules = subprocess.run(command, capture_output=True, text=True).stdout.replace("\\\n", " ")
    # Which name the scanner gives a file behind a link varies from run to run.
    resolve = functools.cache(lambda name: Path(name).resolve())
    lists = [list(map(resolve, shlex.split(rule)[1:])) for rule in rules.splitlines()]
    return {files[0]: files for files in lists if files}


def digest(command: str, files: Iterable[Path]) -> str:
    hashes = {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    return hashlib.sha256(f"{command}{hashes}".replace(str(ROOT), "").encode()).hexdigest()


def main(folder: Path) -> int:
    database = folder / "compile_commands.json"
    inputs = find_inputs(database)
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    PASSES.mkdir(parents=True, exist_ok=True)

    def record_of(source: Path, entry: dict[str, str]) -> Path | None:
        settings = filter(Path.exists, (parent / ".clang-tidy" for parent in source.parents))
        try:
            return PASSES / digest(f"{version}{entry}", [*inputs[source.resolve()], *settings])
        except (KeyError, OSError):
            return None

    def passes(entry: dict[str, str]) -> bool:
        source = Path(entry["file"])
        record = record_of(source, entry)
        if record and record.exists():
            return True
        command = ["clang-tidy", "--quiet", "-p", str(folder), str(source)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(NOISE.sub("", done.stdout), end="", flush=True)
        # A file may have been edited during the check.
        if done.returncode == 0 and record and record == record_of(source, entry):
            record.touch()
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return 0 if all(list(threads.map(passes, json.loads(database.read_text())))) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
