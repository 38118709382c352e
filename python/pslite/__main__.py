"""Prints the paths and flags for building a C or C++ program with the library in this package."""

import argparse
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import NoReturn

PREFIX = Path(__file__).resolve().parent
LIBRARIES = PREFIX / "lib"
OPTIONS = {
    "--prefix": (PREFIX, "the folder with bin, include and lib, for CMAKE_PREFIX_PATH"),
    "--pkgconfig-dir": (LIBRARIES / "pkgconfig", "the folder for PKG_CONFIG_PATH"),
    "--cflags": (
        shlex.join([f"-I{PREFIX / 'include'}", f"-I{PREFIX / 'include/ps/fallback'}"]),
        "the compiler's flags",
    ),
    "--libs": (
        shlex.join([f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lpslite"]),
        "the linker's flags",
    ),
}


def _exec_program(program: str) -> NoReturn:
    """Replaces this process with one of the C programs in the package."""
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / program, [program, *sys.argv[1:]])


def command() -> NoReturn:
    _exec_program("pslite")


def scheduler() -> NoReturn:
    _exec_program("pslite-scheduler")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pslite", description=__doc__)
    for option, (value, description) in OPTIONS.items():
        parser.add_argument(
            option, dest="values", action="append_const", const=value, help=description
        )
    values = parser.parse_args().values
    if not values:
        parser.error("give one of the options. To start a job, use the command `pslite`")
    print(*values)


if __name__ == "__main__":
    main()
