"""Says how to build a C or C++ program against the library inside this package."""

import argparse
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import NoReturn

PREFIX = Path(__file__).resolve().parent
LIBRARIES = PREFIX / "lib"
ANSWERS = {
    "--prefix": (PREFIX, "the folder with bin, include and lib, for CMAKE_PREFIX_PATH"),
    "--pkgconfig-dir": (LIBRARIES / "pkgconfig", "the folder for PKG_CONFIG_PATH"),
    "--cflags": (shlex.quote(f"-I{PREFIX / 'include'}"), "the compiler's flags"),
    "--libs": (
        shlex.join([f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lpslite"]),
        "the linker's flags",
    ),
}


def _become(program: str) -> NoReturn:
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / program, [program, *sys.argv[1:]])


def command() -> NoReturn:
    _become("pslite")


def scheduler() -> NoReturn:
    _become("pslite-scheduler")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pslite", description=__doc__)
    for option, (answer, meaning) in ANSWERS.items():
        parser.add_argument(option, dest="asked", action="append_const", const=answer, help=meaning)
    asked = parser.parse_args().asked
    if not asked:
        parser.error("give one of the options. To start a job, use the command `pslite`")
    print(*asked)


if __name__ == "__main__":
    main()
