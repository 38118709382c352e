"""What an installed pslite gives, and the ways to build a program with it."""

import re

import pytest

from install import abi

C_HEADERS = sorted(f"pslite/{path.name}" for path in abi.ROOT.glob("include/pslite/*.h"))
CXX_HEADERS = sorted(
    str(path.relative_to(abi.ROOT / "include")) for path in abi.ROOT.glob("include/ps/**/*.h")
)
STRICT = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic-errors", "-Werror"]


def library(prefix, name):
    return next(prefix.glob(f"lib*/**/{name}"))


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
@pytest.mark.parametrize("tool", ["pkg-config", "find_package"])
def test_the_first_example_builds_and_runs(linker, prefix, tool, static):
    linker.use_prefix(prefix)
    linker.follow(f"With {tool}, statically" if static else f"With {tool}")
    assert linker.needs_shared_library() != static
    linker.check_first()


def test_the_debian_package_builds_and_runs_the_first_example(linker, build):
    linker.run("cpack", "--config", build / "CPackConfig.cmake", "-B", ".")
    [package] = linker.folder.glob("pslite_*.deb")
    depends = linker.run("dpkg-deb", "--field", package, "Depends")
    needed = ("libzmq", "libprotobuf-c", "libsodium", "libjansson")
    assert all(name in depends for name in needed), depends
    assert not re.search("verbs|rdma|cuda", depends)
    assert "Inst pslite " in linker.run("apt-get", "install", "--simulate", package)

    linker.run("dpkg-deb", "--extract", package, "root")
    linker.use_prefix(linker.folder / "root/usr")
    for recipe in ("With pkg-config", "With find_package"):
        (linker.folder / "first").unlink(missing_ok=True)
        linker.follow(recipe)
        linker.check_first()


def test_the_shared_library_exports_just_what_the_headers_declare(prefix):
    exports = [symbol.partition("@@") for symbol in abi.exports(library(prefix, "libpslite.so.0"))]
    assert sorted(name for name, _, _ in exports) == abi.functions(prefix / "include")
    assert all(name.startswith("pslite_") for name, _, _ in exports)
    assert all(version.startswith("PSLITE_") for _, _, version in exports)


def test_the_static_library_exports_just_what_the_headers_declare(prefix):
    lines = abi.output("nm", "--extern-only", "--defined-only", library(prefix, "libpslite.a"))
    names = re.findall(r"^[0-9a-f]+ \w (\S+)$", lines, re.MULTILINE)
    assert sorted(names) == abi.functions(prefix / "include")


def test_optional_libraries_are_not_linked(prefix):
    headers = abi.output("objdump", "--private-headers", library(prefix, "libpslite.so.0"))
    needed = " ".join(re.findall(r"NEEDED +(\S+)", headers))
    assert "libzmq" in needed
    assert not re.search(r"verbs|rdma|cuda|stdc\+\+", needed)


def test_one_header_includes_the_whole_c_interface(prefix):
    included = abi.output("gcc", "-MM", "-I", ".", "pslite/pslite.h", cwd=prefix / "include")
    assert [header for header in C_HEADERS if header not in included] == []


def compile_alone(user, prefix, headers, suffix, *compiler):
    sources = [user.folder / (header.replace("/", "_") + suffix) for header in headers]
    for header, source in zip(headers, sources, strict=True):
        source.write_text(f"#include <{header}>\n#include <{header}>\n")
    user.use_prefix(prefix)
    user.run(*compiler, *STRICT, *user.run("pkg-config", "--cflags", "pslite").split(), *sources)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("standard", ["c99", "c++11", "c++20"])
def test_each_c_header_compiles_alone(user, prefix, compiler, standard):
    suffix = ".c" if standard == "c99" else ".cc"
    compile_alone(user, prefix, C_HEADERS, suffix, compiler, f"-std={standard}")


@pytest.mark.full
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_each_header_of_the_cxx_interface_compiles_alone(user, prefix, compiler):
    compile_alone(user, prefix, CXX_HEADERS, ".cc", compiler, "-std=c++11")


def test_cxx_links_every_function(linker, prefix):
    """A declaration outside extern "C" would ask for a mangled name."""
    taken = ", ".join(f"(void *){name}" for name in abi.functions(prefix / "include"))
    (linker.folder / "all.cc").write_text(
        f"{abi.includes(prefix / 'include')}void *functions[] = {{{taken}}};\nint main() {{}}\n"
    )
    linker.run("cc", "all.cc", "-I", prefix / "include", library(prefix, "libpslite.so"))
