"""The wheel that scripts/wheel builds needs no system package, and clashes with no other wheel.

It is built from the last commit, so that one build also shows that pip installs from a git URL.
"""

import os
import re
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from bundled_rank import VANS
from processes import PATIENCE, ROOT, run

pytestmark = pytest.mark.full

# The C and C++ run times, which every system has.
SYSTEM = re.compile(r"ld-linux|lib(c|m|dl|pthread|rt|util|resolv|gcc_s|stdc\+\+)\.so")

PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(user CXX)
find_package(pslite REQUIRED)
add_executable(user user.cc)
target_link_libraries(user PRIVATE pslite::pslite)
"""
PROGRAM = """
#include <cstdio>
#include <ps/ps.h>
int main() {
  ps::Start(0);
  if (ps::IsWorker())
    std::printf("one of %d workers\\n", ps::NumWorkers());
  ps::Finalize(0, true);
}
"""


def package_in(programs):
    (package,) = programs.parent.glob("lib/python*/site-packages/pslite")
    return package


def binaries(package):
    return [*package.glob("bin/*"), package / "lib/libpslite.so.0", package / "_core.abi3.so"]


def stem(library):
    """What a library's name keeps in each of its copies: libzmq for libzmq-0123abcd.so.5."""
    return re.split(r"[-.]", Path(library).name)[0]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    command = [ROOT / "scripts/wheel", f"git+file://{ROOT}", tmp_path_factory.mktemp("dist")]
    return Path(subprocess.check_output(command, text=True, timeout=1200).strip())


@pytest.fixture(scope="module")
def unrepaired(wheel, install):
    return install(*wheel.parent.glob("unrepaired/*.whl"))


@pytest.fixture(scope="module")
def bundled(wheel, install):
    return install(wheel, "pyzmq")


@pytest.fixture(scope="module")
def linked(unrepaired):
    """The libraries that the unrepaired wheel takes from this host, without the run times."""
    found = re.findall(r"=> (/\S+)", run("ldd", *binaries(package_in(unrepaired))))
    paths = {Path(name) for name in found if stem(name) != "libpslite" and not SYSTEM.search(name)}
    assert {"libzmq", "libprotobuf", "libsodium", "libjansson"} <= set(map(stem, paths))
    return paths


@pytest.fixture
def clean(linked, hosts, tmp_path):
    """The words that run a command on a host without those libraries.

    An overlay hides each file for which its upper folder has a device with the number 0.
    """
    (folder,) = {path.parent.resolve() for path in linked}
    upper = tmp_path / "hidden"
    upper.mkdir()
    for path in linked:
        for file in folder.glob(path.name.split(".so")[0] + ".so*"):
            os.mknod(upper / file.name, stat.S_IFCHR, 0)
    hide = f'mount -t overlay -o "lowerdir={upper}:{folder}" none {folder} && exec "$@"'
    return [*hosts[0].prefix, "unshare", "--mount", "sh", "-c", hide, "sh"]


def attempt(*command, **settings):
    environment = {**os.environ, **settings}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


def test_it_installs_from_a_git_url(unrepaired):
    job = [unrepaired / "pslite", "run", "-s", 1, "-w", 1, "--", unrepaired / "python", "-c"]
    assert run(*job, "import pslite; print(pslite.start().count())").split() == ["1", "1"]


def test_the_unrepaired_wheel_fails_on_the_clean_host(unrepaired, clean):
    programs = package_in(unrepaired) / "bin"
    commands = [[program] for program in programs.iterdir()]
    for command in [*commands, [unrepaired / "python", "-c", "import pslite"]]:
        assert "cannot open shared object file" in attempt(*clean, *command).stderr


def test_jobs_run_beside_pyzmq_and_pytorch_in_any_order_of_imports(bundled, linked, clean):
    orders = [["pslite", "zmq", "torch"], ["torch", "zmq", "pslite"]]
    ranks = [[scope, *order] for scope in ("local", "global") for order in orders]
    first_port = 9000
    settings = {
        "DMLC_NUM_SERVER": len(ranks),
        "DMLC_NUM_WORKER": len(ranks),
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "PSLITE_START_TIMEOUT": PATIENCE,
    }

    def schedule(port):
        return run(*clean, bundled / "pslite-scheduler", DMLC_PS_ROOT_PORT=port, **settings)

    def work(arguments):
        script = Path(__file__).with_name("bundled_rank.py")
        command = [*clean, bundled / "python", script, *arguments]
        return run(*command, DMLC_ROLE="joint", DMLC_PS_ROOT_PORT=first_port, **settings)

    with ThreadPoolExecutor(len(VANS) + len(ranks)) as threads:
        schedulers = threads.map(schedule, range(first_port, first_port + len(VANS)))
        outputs = list(threads.map(work, ranks))
        list(schedulers)

    alone = run(bundled / "python", "-c", "import zmq; print(zmq.zmq_version())")
    for output in outputs:
        assert output.startswith(alone)
        mapped = set(map(Path, re.findall(r" (/.*\.so.*)", output)))
        assert {path.parent.name for path in mapped if stem(path) == "libzmq"} == {
            "pslite.libs",
            "pyzmq.libs",
        }
        assert not mapped & {path.resolve() for path in linked}


def test_no_symbol_can_bind_to_another_package(bundled):
    package = package_in(bundled)
    libraries = list(package.with_name("pslite.libs").iterdir())
    exported = run("nm", "-D", "--defined-only", *libraries, package / "lib/libpslite.so.0")
    imported = run("nm", "-D", "--undefined-only", *libraries, *binaries(package))
    names = re.findall(r" [^A\s] (\S+)", exported) + re.findall(r" U (\S+)", imported)
    assert any("zmq_msg_send" in name for name in names)
    foreign = [name for name in names if not re.search("^pslite_|^_?Py|@(GLIBC|CXXABI|GCC)", name)]
    assert foreign == []


def test_programs_in_c_and_cxx_build_with_it_and_run_on_the_clean_host(bundled, clean, tmp_path):
    package = package_in(bundled)
    shutil.copy(ROOT / "examples/first.c", tmp_path)
    flags = run("pkg-config", "--cflags", "--libs", package / "lib/pkgconfig/pslite.pc").split()
    run("cc", "first.c", "-o", "first", *flags, f"-Wl,-rpath,{package}/lib", cwd=tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "user.cc").write_text(PROGRAM)
    run("cmake", "-GNinja", f"-DCMAKE_PREFIX_PATH={package}", ".", cwd=tmp_path)
    run("ninja", cwd=tmp_path)
    job = [*clean, bundled / "pslite", "run", "-s", 2, "-w", 2, "--"]
    assert run(*job, tmp_path / "first").count("pulled 2 4 6 8") == 2
    assert run(*job, tmp_path / "user").count("one of 2 workers") == 2


def test_rdma_libfabric_and_hwloc_come_from_the_system(bundled, clean):
    doctor = attempt(*clean, bundled / "pslite", "doctor", PSLITE_VAN="fabric", LD_DEBUG="files")
    loaded = re.findall(r"calling init: (/\S+)", doctor.stderr)
    of_the_system = {stem(path) for path in loaded if not path.startswith(str(bundled.parent))}
    assert {"libibverbs", "librdmacm", "libfabric"} <= of_the_system, doctor.stdout
    assert re.search(r"libibverbs 1\.", doctor.stdout)  # libfabric would load it too
    # Only a host with adapters to choose from loads hwloc.
    assert b"libhwloc.so" in (package_in(bundled) / "lib/libpslite.so.0").read_bytes()


def test_each_bundled_library_has_its_licence(bundled, linked):
    packages = package_in(bundled).parent
    (folder,) = packages.glob("pslite-*.dist-info/licenses/bundled")
    owners = dict(re.findall(r"^(lib\S+): (\S+),", (folder / "README").read_text(), re.M))
    assert set(owners) == {path.name for path in packages.glob("pslite.libs/*")}
    assert set(map(stem, owners)) == set(map(stem, linked))
    for owner in [*owners.values(), "libxxhash-dev"]:  # whose header is compiled in
        terms = (folder / f"{owner}.copyright").read_text()
        for text in re.findall(r"common-licenses/[\w.-]*\w", terms):
            assert (folder / text).exists()
