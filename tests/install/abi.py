"""Records the C interface, and finds what a later one breaks.

usage: abi.py LIBRARY    records the baseline; scripts/record-abi builds the library and calls this

libabigail compares the types. It reads them from a probe that sees only the public headers, since
the library's own debug information also describes the inside of every handle. What it can't see
there is kept as lines of text, none of which may go: the soname, the versioned symbols, the values
of constants, and the names of fields.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
BASELINE = Path(__file__).resolve().parent / "baseline"
ABIDW = (
    "abidw --no-architecture --no-corpus-path --no-comp-dir-path --no-elf-needed --no-show-locs "
    "--short-locs --type-id-style hash"
)
NOT_CONSTANTS = re.compile(r"PSLITE_(API|VERSION_.*|SNAPSHOT_VERSION)")


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def exports(library):
    """The symbols of a shared library, each with its version."""
    lines = output("nm", "--dynamic", "--defined-only", "--with-symbol-versions", library)
    return [name for _, kind, name in map(str.split, lines.splitlines()) if kind != "A"]


def includes(include):
    return "".join(
        f"#include <pslite/{path.name}>\n" for path in sorted(include.glob("pslite/*.h"))
    )


def preprocess(include, *options):
    return output("gcc", "-E", "-P", *options, "-I", include, "-", input=includes(include))


def functions(include):
    """The names of the functions that the headers declare."""
    declaration = r'visibility\("default"\)\)\)[^;(]*?(\w+) *\('
    return sorted(set(re.findall(declaration, preprocess(include))))


def constants(include, folder):
    enumerators = re.findall(r"\bPSLITE_\w+", preprocess(include))
    macros = re.findall(r"^#define (PSLITE_\w+) \S", preprocess(include, "-dM"), re.MULTILINE)
    names = sorted(name for name in {*enumerators, *macros} if not NOT_CONSTANTS.fullmatch(name))
    prints = "".join(f'printf("{name} %lld\\n", (long long)({name}));\n' for name in names)
    program = f"#include <stdio.h>\n{includes(include)}int main(void) {{\n{prints}}}\n"
    output("gcc", "-I", include, "-x", "c", "-", "-o", folder / "constants", input=program)
    return output(folder / "constants").splitlines()


def types(include, folder):
    probes = "".join(f"__typeof__({name}) *type_of_{name};\n" for name in functions(include))
    (folder / "probe.c").write_text(includes(include) + probes)
    output("gcc", "-g", "-shared", "-fPIC", "-I", include, "probe.c", "-o", "probe.so", cwd=folder)
    return output(*ABIDW.split(), folder / "probe.so")


def structs(tree):
    return {
        struct.get("name"): struct
        for struct in tree.iter("class-decl")
        if struct.find("*") is not None
    }


def field_names(struct):
    return [field.get("name") for field in struct.iter("var-decl")]


def record(library, include, baseline):
    with tempfile.TemporaryDirectory() as folder:
        xml = types(include, Path(folder))
        values = constants(include, Path(folder))
    sonames = re.findall(r"SONAME +(\S+)", output("objdump", "--private-headers", library))
    fields = [
        f"{name}.{field}"
        for name, struct in sorted(structs(ElementTree.fromstring(xml)).items())
        for field in field_names(struct)
    ]
    facts = {
        "soname": sonames,
        "symbol": sorted(exports(library)),
        "constant": values,
        "field": fields,
    }
    baseline.mkdir(exist_ok=True)
    (baseline / "types.abi").write_text(xml)
    (baseline / "facts.txt").write_text(
        "".join(f"{kind} {fact}\n" for kind, found in facts.items() for fact in found)
    )


def drop_added_fields(old_tree, new_tree):
    """Cuts each struct back to its recorded fields, and yields those that weren't safe to add.

    libabigail's own suppression of trailing fields would hide the struct's other changes too.
    """
    old_structs = structs(old_tree)
    for name, new in structs(new_tree).items():
        old = old_structs.get(name)
        if old is None or len(new) <= len(old) or field_names(new)[: len(old)] != field_names(old):
            continue
        size = old.get("size-in-bits")
        in_padding = int(new[len(old)].get("layout-offset-in-bits")) < int(size)
        if in_padding and field_names(old)[0] == "struct_size":
            yield f"{name}.{field_names(new)[len(old)]} lies in bytes that old programs leave unset"
        del new[len(old) :]
        new.set("size-in-bits", size)


def breaks(library, include, baseline):
    """What a program built for the baseline would find changed. Empty if nothing."""
    with tempfile.TemporaryDirectory() as name:
        now = Path(name)
        record(library, include, now)
        facts = set((now / "facts.txt").read_text().splitlines())
        old_facts = (baseline / "facts.txt").read_text().splitlines()
        found = [f"gone or changed: {fact}" for fact in old_facts if fact not in facts]

        tree = ElementTree.parse(now / "types.abi")
        found += drop_added_fields(ElementTree.parse(baseline / "types.abi"), tree)
        tree.write(now / "types.abi")
        compared = subprocess.run(
            ["abidiff", "--no-added-syms", baseline / "types.abi", now / "types.abi"],
            capture_output=True,
            text=True,
        )
    if compared.returncode:
        found.append(f"abidiff:\n{compared.stdout}{compared.stderr}")
    return "\n".join(found)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    record(Path(sys.argv[1]), ROOT / "include", BASELINE)
