"""The first example: in the build, and built as a user would against an installed pslite."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from ports import held_port

SOURCE = Path(__file__).resolve().parents[2] / "examples/first.c"


def output_of(*command, **settings):
    environment = {**os.environ, **settings}
    return subprocess.check_output(command, env=environment, text=True, timeout=300)


def assert_sums(output, workers):
    sums = " ".join(str(workers * value) for value in (1, 2, 3, 4))
    expected = (f"worker {i} pulled {sums}" for i in range(workers))
    assert sorted(output.splitlines()) == sorted(expected)


def assert_works(prefix, program, **settings):
    command = [prefix / "bin/pslite", "run", "-s", "2", "-w", "2", program]
    assert_sums(output_of(*command, **settings), 2)


@pytest.fixture(scope="module")
def cache(build):
    text = (build / "CMakeCache.txt").read_text()
    return dict(re.findall(r"^(\w+):\w+=(.*)$", text, re.MULTILINE))


@pytest.fixture(scope="module")
def flags(cache):
    """What a program needs to link a library that was built with sanitizers."""
    return [f"-fsanitize={cache['PSLITE_SANITIZE']}"] if cache["PSLITE_SANITIZE"] else []


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """Installed in one place, and moved to another."""
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


@pytest.fixture(scope="module")
def libraries(prefix, cache):
    return prefix / cache["CMAKE_INSTALL_LIBDIR"]


def test_it_is_short():
    assert len(SOURCE.read_text().splitlines()) < 80


@pytest.mark.parametrize(("job", "workers"), [("", 1), ("-s 2 -w 3", 3), ("-j 2", 2)])
def test_every_worker_pulls_the_sum(pslite, build, job, workers):
    result = pslite("run", *job.split(), build / "bin/first")
    assert result.returncode == 0, result.stderr
    assert_sums(result.stdout, workers)


@pytest.mark.full
def test_a_large_job_finishes(pslite, build):
    result = pslite("run", "-s", 4, "-w", 128, build / "bin/first", timeout=600)
    assert result.returncode == 0, result.stderr
    assert_sums(result.stdout, 128)


def test_it_can_be_the_scheduler_too(build):
    with held_port() as port:
        output = output_of(
            "sh",
            "-c",
            'DMLC_ROLE=joint "$0" & DMLC_ROLE=scheduler "$0" && wait $!',
            build / "bin/first",
            DMLC_NUM_SERVER="1",
            DMLC_NUM_WORKER="1",
            DMLC_PS_ROOT_URI="127.0.0.1",
            DMLC_PS_ROOT_PORT=str(port),
            PSLITE_START_TIMEOUT="120",
        )
    assert_sums(output, 1)


@pytest.mark.parametrize("name", ["pslite", "pslite-scheduler", "pslite-throughput"])
def test_installed_programs_find_their_own_library(prefix, libraries, name):
    found = re.search(r"libpslite\.so\.0 => (\S+)", output_of("ldd", prefix / "bin" / name))
    assert Path(found[1]).parent.samefile(libraries)


def test_the_library_exports_its_whole_interface_and_no_more(prefix, libraries):
    headers = "".join(path.read_text() for path in (prefix / "include/pslite").glob("*.h"))
    declared = set(re.findall(r"^PSLITE_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    listing = output_of("nm", "--dynamic", "--defined-only", libraries / "libpslite.so")
    assert set(re.findall(r" [^A ] (\w+)", listing)) == declared


@pytest.mark.parametrize("static", [False, True])
def test_it_builds_through_pkg_config(prefix, libraries, cache, flags, tmp_path, static):
    query = ["pkg-config", "--cflags", "--libs", *["--static"] * static, "pslite"]
    found = output_of(*query, PKG_CONFIG_PATH=str(libraries / "pkgconfig"))
    if static:
        found = found.replace("-lpslite", "-l:libpslite.a")
    strict = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", *flags]
    program = tmp_path / "first"
    output_of(cache["CMAKE_C_COMPILER"], *strict, SOURCE, "-o", program, *shlex.split(found))
    assert_works(prefix, program, LD_LIBRARY_PATH="" if static else str(libraries))


def test_it_builds_through_find_package(prefix, cache, flags, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(user C)
        find_package(pslite 0.1 REQUIRED COMPONENTS static)
        foreach(library pslite static)
          add_executable(with_${{library}} "{SOURCE}")
          target_link_libraries(with_${{library}} pslite::${{library}})
        endforeach()
    """)
    folder = tmp_path / "build"
    compiler = {"CC": cache["CMAKE_C_COMPILER"], "CFLAGS": " ".join(flags)}
    options = ["-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"]
    output_of("cmake", "-S", tmp_path, "-B", folder, *options, **compiler)
    output_of("cmake", "--build", folder)
    assert_works(prefix, folder / "with_pslite")
    assert_works(prefix, folder / "with_static")
