"""The interface keeps what was recorded, and the check can tell a break from an addition."""

import pytest

from install import abi

HEADER = """
#include <stddef.h>
#include <stdint.h>
#define PSLITE_API __attribute__((visibility("default")))
#define PSLITE_LIMIT 16
enum { PSLITE_RED = 1, PSLITE_GREEN = 2 };
typedef enum pslite_kind { PSLITE_ONE = 0, PSLITE_TWO = 1 } pslite_kind;
typedef struct pslite_handle pslite_handle;
typedef struct pslite_event { uint32_t number; } pslite_event;
typedef struct pslite_plan {
  size_t struct_size;
  uint64_t first;
  uint64_t second;
  void (*told)(const pslite_event *event);
  uint32_t last;
} pslite_plan;
PSLITE_API int pslite_open(pslite_handle *handle, const pslite_plan *plan, pslite_kind kind);
PSLITE_API int pslite_close(pslite_handle *handle);
// soname: libpslite.so.0 version: PSLITE_0
"""
TRAILING = ("uint32_t last;", "uint32_t last; uint64_t added;")

ADDITIONS = {
    "nothing": [],
    "function": [("// soname", "PSLITE_API int pslite_new(void);\n// soname")],
    "trailing field": [TRAILING],
    "trailing field of a callback's argument": [("number;", "number; uint32_t more;")],
    "enumerator": [("PSLITE_TWO = 1", "PSLITE_TWO = 1, PSLITE_THREE = 2")],
}
# Each with a word that the report must have.
BREAKS = {
    "function removed": ("pslite_close", [("PSLITE_API int pslite_close", "// ")]),
    "parameter added": ("pslite_close", [("*handle);", "*handle, int flags);")]),
    "result widened": ("pslite_close", [("int pslite_close", "long pslite_close")]),
    "field inserted": ("middle", [("uint64_t second;", "uint64_t middle; uint64_t second;")]),
    "fields swapped": ("offset", [("first;\n  uint64_t second", "second;\n  uint64_t first")]),
    "field renamed": ("pslite_plan.first", [("first", "initial")]),
    "field retyped beside a trailing one": (
        "first",
        [("uint64_t first", "double first"), TRAILING],
    ),
    "callback's argument changed": ("number", [("uint32_t number", "uint64_t number"), TRAILING]),
    "field in the padding": ("added", [("uint32_t last;", "uint32_t last; uint32_t added;")]),
    "unnamed enumerator": ("PSLITE_GREEN", [("PSLITE_GREEN = 2", "PSLITE_GREEN = 4")]),
    "macro": ("PSLITE_LIMIT", [("PSLITE_LIMIT 16", "PSLITE_LIMIT 8")]),
    "soname": ("libpslite.so.0", [("so.0", "so.1")]),
    "symbol version": ("PSLITE_0", [("PSLITE_0", "PSLITE_1")]),
}


def make_library(folder, edits):
    """A library and its header, after the edits."""
    header = HEADER
    for old, new in edits:
        assert header.count(old) == 1
        header = header.replace(old, new)
    (folder / "pslite").mkdir()
    (folder / "pslite/sample.h").write_text(header)
    *_, soname, _, version = header.split()
    (folder / "map").write_text(f"{version} {{ global: pslite_*; local: *; }};")
    source = "".join(f"void {name}(void) {{}}\n" for name in abi.functions(folder))
    link = f"-Wl,-soname,{soname},--version-script,map"
    abi.output(
        "gcc", "-shared", "-fPIC", link, "-xc", "-", "-o", "lib.so", input=source, cwd=folder
    )
    return folder / "lib.so", folder


@pytest.fixture(scope="module")
def sample_baseline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    abi.record(*make_library(folder, []), folder / "baseline")
    return folder / "baseline"


def test_the_interface_keeps_the_baseline(build):
    found = abi.breaks(build / "lib/libpslite.so", abi.ROOT / "include", abi.BASELINE)
    if found:
        pytest.fail(f"{found}\nIf this break is meant, run scripts/record-abi.", pytrace=False)


@pytest.mark.parametrize("change", ADDITIONS)
def test_an_addition_is_no_break(change, sample_baseline, tmp_path):
    assert abi.breaks(*make_library(tmp_path, ADDITIONS[change]), sample_baseline) == ""


@pytest.mark.parametrize("change", BREAKS)
def test_a_break_is_reported(change, sample_baseline, tmp_path):
    word, edits = BREAKS[change]
    assert word in abi.breaks(*make_library(tmp_path, edits), sample_baseline)
