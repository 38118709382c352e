"""Gives the symbols of a wheel's bundled libraries names that no other library has.

usage: rename_bundled_symbols.py UNPACKED_WHEEL

auditwheel renames only files. If a process loaded another ZeroMQ with RTLD_GLOBAL, such as pyzmq's,
pslite would call that one. If it loaded pslite with RTLD_GLOBAL, pyzmq would call pslite's ZeroMQ
for the functions that both have, and its own for the rest.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = "pslite_bundled_"
SYSTEM_VERSIONS = ("GLIBC", "CXXABI", "GCC")


def is_elf(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(b"\x7fELF")


def symbols(path: Path, *options: str) -> set[str]:
    """The dynamic symbols of a file, without those that it takes from the C and C++ run times.

    A bundled library may define such a name too, as libbsd does with arc4random.
    """
    command = ["nm", "--dynamic", "--portability", "--with-symbol-versions", *options, str(path)]
    found = set()
    for line in subprocess.check_output(command, text=True).splitlines():
        symbol, kind = line.split()[:2]
        name, _, version = symbol.partition("@")
        names_a_version = kind == "A"
        if not names_a_version and not version.startswith(SYSTEM_VERSIONS):
            found.add(name)
    return found


def rename(path: Path, names: set[str]) -> None:
    with tempfile.NamedTemporaryFile("w") as table:
        table.writelines(f"{name} {PREFIX}{name}\n" for name in names)
        table.flush()
        subprocess.run(["patchelf", "--rename-dynamic-symbols", table.name, path], check=True)


def main(wheel: Path) -> None:
    bundled: set[str] = set()
    for library in (wheel / "pslite.libs").iterdir():
        bundled |= symbols(library, "--defined-only")
    for path in filter(is_elf, wheel.rglob("*")):
        if names := symbols(path) & bundled:
            rename(path, names)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
