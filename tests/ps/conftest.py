import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parents[1] / "include"


@pytest.fixture
def compiled(build, tmp_path):
    """Builds a program from this folder's sources, with pkg-config's flags and the given ones."""

    def compile_program(sources, *flags):
        cache = (build / "CMakeCache.txt").read_text()
        sanitizers = re.findall(r"^PSLITE_SANITIZE:\w+=(.+)$", cache, re.MULTILINE)
        program = tmp_path / "program"
        command = ["c++", "-std=c++11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-o", program]
        command += [f"-fsanitize={names}" for names in sanitizers]
        command += [f"-I{INCLUDE}", f"-I{INCLUDE}/ps/fallback", *(HERE / s for s in sources)]
        command += [f"-L{build}/lib", f"-Wl,-rpath,{build}/lib", "-lpslite", "-lpthread", *flags]
        subprocess.run(command, check=True, timeout=900)
        return program

    return compile_program
