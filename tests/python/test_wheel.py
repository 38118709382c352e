"""What pip installs: the commands, the C library, the types and the manual's examples."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ROOT, run

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(first C)
find_package(pslite REQUIRED)
add_executable(first first.c)
target_link_libraries(first PRIVATE pslite::pslite)
"""


@pytest.mark.parametrize("finder", ["flags", "pkg-config", "cmake"])
def test_an_outside_project_builds_the_first_example(installed, tmp_path, finder):
    def ask(*options):
        return run(installed / "python", "-m", "pslite", *options).strip()

    shutil.copy(ROOT / "examples/first.c", tmp_path)
    if finder == "cmake":
        (tmp_path / "CMakeLists.txt").write_text(PROJECT)
        run("cmake", "-GNinja", f"-DCMAKE_PREFIX_PATH={ask('--prefix')}", ".", cwd=tmp_path)
        run("ninja", cwd=tmp_path)
    else:
        if finder == "flags":
            flags = shlex.split(ask("--cflags", "--libs"))
            assert any(Path(flag[2:], "dmlc/logging.h").exists() for flag in flags)
        else:
            folder = ask("--pkgconfig-dir")
            found = run("pkg-config", "--cflags", "--libs", "pslite", PKG_CONFIG_PATH=folder)
            flags = [*shlex.split(found), f"-Wl,-rpath,{folder}/.."]
        run("cc", "first.c", "-o", "first", *flags, cwd=tmp_path)
    output = run(installed / "pslite", "run", "-s", 2, "-w", 2, "--", tmp_path / "first")
    assert output.count("pulled 2 4 6 8") == 2
    assert str(installed.parent) in run("ldd", tmp_path / "first")


def test_the_commands_are_the_librarys(pslite, installed):
    assert pslite.__version__ in run(installed / "pslite", "version")
    assert list(Path(pslite.__file__).parents[1].glob(f"pslite-{pslite.__version__}.dist-info"))
    unset = subprocess.run([installed / "pslite-scheduler"], capture_output=True, text=True)
    assert unset.returncode != 0 and "DMLC_" in unset.stderr


def test_the_package_needs_only_the_run_time_libraries(pslite):
    folder = Path(pslite.__file__).parent
    binaries = [*folder.glob("bin/*"), *folder.glob("lib/*.so"), folder / "_core.abi3.so"]
    needed = set(re.findall(r"NEEDED.*\[lib([^.]+)", run("readelf", "-d", *binaries)))
    libc = {"c", "m", "dl", "pthread", "rt", "util"}
    assert needed - libc == {"pslite", "zmq", "protobuf-c", "sodium", "jansson"}


def test_pytorch_is_optional(installed):
    code = "import sys, pslite; print('torch' in sys.modules)"
    assert run(installed / "python", "-c", code) == "False\n"


def test_a_type_checker_sees_the_packages_types(installed, tmp_path):
    (tmp_path / "user.py").write_text("import pslite\npslite.start().worker(app='one')\n")
    mypy = [sys.executable, "-m", "mypy", "--python-executable", installed / "python", "user.py"]
    output = subprocess.run(mypy, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'Argument "app" to "worker" of "Node" has incompatible type "str"' in output


def test_the_manuals_programs_print_what_it_says(installed, tmp_path):
    pattern = r"```python\n# (\w+\.py)\n(.*?)```\n\n```\n\$ pslite (.*?) python \1\n(.*?)```"
    programs = re.findall(pattern, (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert len(programs) == 3
    for name, code, arguments, printed in programs:
        (tmp_path / name).write_text(code)
        command = [installed / "pslite", *arguments.split(), installed / "python", name]
        assert sorted(run(*command, cwd=tmp_path).splitlines()) == printed.splitlines()


def test_the_manual_names_every_c_function_that_the_package_does_not_call():
    def text_of(pattern):
        return "".join(path.read_text() for path in ROOT.glob(pattern))

    functions = re.findall(r"^PSLITE_API [^(;]*?(\w+)\(", text_of("include/pslite/*.h"), re.M)
    assert "pslite_start" in functions
    known = re.findall(r"\w+", text_of("python/src/*.c") + text_of("docs/python.md"))
    assert set(functions) - set(known) == set()


@pytest.mark.full
def test_a_missing_build_dependency_is_named(base_python, tmp_path):
    result = subprocess.run(
        [base_python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT],
        env={**os.environ, "PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "apt-get install libzmq3-dev" in result.stdout + result.stderr
