"""Writes a compilation database with exactly one command for each source, for clang-tidy.

usage: tidy_database.py BUILD_FOLDER OUTPUT_FOLDER <SOURCES

A source that several targets share would be analysed once for each, and one that the build doesn't
list, such as the Python extension or a stand-in, would get the flags of whatever has a similar
name. The largest sources come first, so that parallel runs end together.
"""

import json
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def plain_command(source: Path, build: Path) -> dict[str, object]:
    compiler = ["clang", "-std=gnu11"] if source.suffix == ".c" else ["clang++", "-std=gnu++11"]
    folders = (ROOT / "include", ROOT / "src", ROOT / "tests", build / "src")
    flags = ["-Wall", "-Wextra", "-D_GNU_SOURCE", "-isystem", sysconfig.get_path("include")]
    return {
        "directory": str(build),
        "file": str(source),
        "arguments": [*compiler, *flags, *(f"-I{folder}" for folder in folders), "-c", str(source)],
    }


def main() -> None:
    build, output = (Path(argument).resolve() for argument in sys.argv[1:])
    commands = json.loads((build / "compile_commands.json").read_text())
    listed = {Path(command["file"]).resolve(): command for command in commands}
    sources = [Path(line).resolve() for line in sys.stdin.read().splitlines()]
    sources.sort(key=lambda source: (source.suffix == ".c", -source.stat().st_size))
    database = [listed.get(source) or plain_command(source, build) for source in sources]
    output.mkdir(parents=True, exist_ok=True)
    (output / "compile_commands.json").write_text(json.dumps(database))


if __name__ == "__main__":
    main()
