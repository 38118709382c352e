"""Builds from source, on hosts and with tools other than those of the build under test."""

import os
import platform
import re
import shutil

import pytest
from ports import held_port

from install import abi, manual
from install.user import User

# The folders of the tests are root's alone.
KEEP_READING = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override")

ARM64_PACKAGES = (
    "libc6-dev libzmq3-dev libprotobuf-c-dev libsodium-dev libjansson-dev libxxhash-dev "
    "libibverbs-dev librdmacm-dev"
)


def copy_checkout(folder):
    """A copy of the working tree, committed to a repository of its own."""
    copy = folder / "checkout"
    shutil.copytree(abi.ROOT, copy, ignore=shutil.ignore_patterns(".*", "build*", "tests"))
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ("init -q -b main", "add .", "commit -q --no-gpg-sign --no-verify -m copy"):
        abi.output("git", *author, *command.split(), cwd=copy)
    return copy


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path)


def hide_rdma_and_cuda(user):
    """Makes their headers fail to compile, as missing ones do. Returns options for CMake."""
    hidden = user.folder / "hidden"
    for header in ("infiniband/verbs.h", "rdma/rdma_cma.h", "cuda.h", "cuda_runtime.h"):
        (hidden / header).parent.mkdir(parents=True, exist_ok=True)
        (hidden / header).write_text("#error this host lacks this header\n")
    user.use_compiler("gcc", f"-I{hidden}")
    return ["-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON", "-DCMAKE_CUDA_COMPILER=NOTFOUND"]


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    """A user with a ./first that has no sanitizer, and what building it printed."""
    user = User(tmp_path_factory.mktemp("fetched"))
    checkout = copy_checkout(user.folder)
    options = [*hide_rdma_and_cuda(user), f"-DPSLITE_URL={checkout.as_uri()}", "-DPSLITE_WERROR=ON"]
    return user, user.follow("With FetchContent", *options)


def test_fetch_content_works_on_a_host_without_rdma_core_and_cuda(fetched, build):
    user, printed = fetched
    assert "the rdma van is left out" in printed
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (user.folder / "CMakeCache.txt").read_text()

    pslite = build / "bin/pslite"
    user.check_first(pslite=pslite)
    user.check_first(pslite=pslite, PSLITE_VAN="rdma,tcp")
    refused = user.attempt(pslite, "run", "--", "./first", PSLITE_VAN="rdma")
    assert refused.returncode != 0
    assert "built without RDMA" in refused.stdout


def run_within_limit(user, van, *limit):
    """Runs a whole job in one process. Returns whether it worked; if not, it must say why."""
    with held_port() as port:
        done = user.attempt(
            "timeout", 60, *limit, "./first",
            DMLC_ROLE="joint", DMLC_NUM_SERVER="1", DMLC_NUM_WORKER="1",
            DMLC_PS_ROOT_URI="127.0.0.1", DMLC_PS_ROOT_PORT=str(port),
            PSLITE_RANK="0", PSLITE_EMBED_SCHEDULER="1", PSLITE_START_TIMEOUT="10",
            PSLITE_TOKEN="limited", PSLITE_VAN=van,
        )  # fmt: skip
    assert done.returncode in (0, 1), (limit, done.stdout)
    expected = "pulled 1 2 3 4" if done.returncode == 0 else "ulimit|memory"
    assert re.search(expected, done.stdout), (limit, done.stdout)
    return done.returncode == 0


@pytest.mark.parametrize("van", ["shm,tcp,zmq", "zmq"])
def test_a_low_limit_on_address_space_ends_in_an_error(fetched, van):
    sizes = [*range(24, 200, 8), *range(200, 1000, 40), 4000]
    worked = [run_within_limit(fetched[0], van, "prlimit", f"--as={size << 20}") for size in sizes]
    assert (worked[0], worked[-1]) == (False, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become a user who has no process")
@pytest.mark.parametrize("van", ["shm,tcp,zmq", "zmq"])
def test_a_low_limit_on_threads_ends_in_an_error(fetched, van):
    become = ("setpriv", f"--reuid={1_000_000 + os.getpid()}", *KEEP_READING)
    worked = [
        run_within_limit(fetched[0], van, *become, "prlimit", f"--nproc={count}")
        for count in range(1, 30)
    ]
    assert (worked[0], worked[-1]) == (False, True)


def test_a_required_rdma_van_stops_a_build_without_its_headers(user):
    hide_rdma_and_cuda(user)
    refused = user.attempt("cmake", abi.ROOT, "-DPSLITE_RDMA=ON")
    assert refused.returncode != 0
    assert "libibverbs-dev" in refused.stdout


def test_missing_libraries_are_named_together(user):
    no_libraries = {"PKG_CONFIG_LIBDIR": str(user.folder), "PKG_CONFIG_PATH": ""}
    refused = user.attempt("cmake", abi.ROOT, **no_libraries)
    assert refused.returncode != 0
    packages = "libzmq3-dev libprotobuf-c-dev libsodium-dev libjansson-dev libxxhash-dev"
    assert f"apt-get install {packages}" in " ".join(refused.stdout.split())


@pytest.mark.full
@pytest.mark.parametrize("compilers", [("gcc", "g++"), ("clang", "clang++")], ids=lambda c: c[0])
def test_the_manual_installs_from_source(user, checkout, compilers):
    [(_, commands)] = manual.blocks("install.md", "From source")
    flags = dict(zip(("CC", "CXX"), compilers, strict=True), CFLAGS="-Werror", CXXFLAGS="-Werror")
    user.run("sh", "-ec", f"cd checkout\n{commands}", HOME=str(user.folder), **flags)
    user.use_prefix(user.folder / ".local")
    user.use_compiler(shutil.which(compilers[0]))
    for recipe in ("With pkg-config", "With pkg-config, statically"):
        user.follow(recipe)
        user.check_first()


@pytest.mark.full
def test_the_programs_build_without_rdma_core_and_cuda(user):
    user.build(abi.ROOT, *hide_rdma_and_cuda(user), "-DCMAKE_BUILD_TYPE=None", "-DPSLITE_WERROR=ON")
    user.check_first("bin/first", pslite="bin/pslite")


@pytest.fixture
def arm64_sysroot(user):
    """This distribution's arm64 packages, unpacked. The system's package lists stay as they are."""
    state, sysroot = user.folder / "apt", user.folder / "sysroot"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = [
        "APT::Architecture=arm64",
        "APT::Architectures=arm64",
        f"Dir::State={state}",
        f"Dir::State::status={state}/status",
        f"Dir::Cache={state}",
        "Debug::NoLocking=1",
    ]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    user.attempt(*apt, "update")  # sources without arm64 fail, and do no harm
    download = ["install", "--download-only", "--no-install-recommends", *ARM64_PACKAGES.split()]
    done = user.attempt(*apt, *download)
    if done.returncode:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"this host's package sources have no arm64: {done.stdout}")
    for package in state.glob("archives/*.deb"):
        user.run("dpkg-deb", "--extract", package, sysroot)
    for link in sysroot.glob("**/*"):
        if link.is_symlink() and (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(sysroot / target.relative_to("/"))
    if not (sysroot / "lib").exists():
        (sysroot / "lib").symlink_to("usr/lib")
    return sysroot


@pytest.mark.full
@pytest.mark.skipif(platform.machine() == "aarch64", reason="every other build is for arm64")
def test_a_cross_build_for_arm64_joins_a_job_of_this_host(user, checkout, arm64_sysroot, build):
    [(_, commands)] = manual.blocks("install.md", "Cross-compiling for arm64")
    user.run("sh", "-ec", f"cd checkout\n{commands}", SYSROOT=str(arm64_sysroot), CFLAGS="-Werror")
    arm64 = checkout / "build/arm64"
    assert "AArch64" in user.run("readelf", "--file-header", arm64 / "lib/libpslite.a")
    native = abi.exports(build / "lib/libpslite.so")
    assert sorted(abi.exports(arm64 / "lib/libpslite.so")) == sorted(native)

    emulated = f"qemu-aarch64 -L {arm64_sysroot} {arm64}/bin/first"
    for van in ("shm", "tcp", "zmq"):
        for role in ("worker", "server"):
            either = f'[ "$DMLC_ROLE" = {role} ] && exec {emulated} || exec {build}/bin/first'
            user.check_first("sh", "-c", either, pslite=build / "bin/pslite", PSLITE_VAN=van)
