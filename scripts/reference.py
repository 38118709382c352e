#!/usr/bin/env python3
"""Writes docs/reference.md from the public headers and their comments.

A header's first comment introduces its section. After that, each run of lines between blank ones is
an entry: a comment, then the declarations that it describes. A comment of the form
`/* ---- Title ---- */` is left out, and comments inside declarations stay where they are.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADERS = ROOT / "include/pslite"
PAGE = ROOT / "docs/reference.md"
# A reader's order. Any other header follows these.
ORDER = ["status", "node", "worker", "ticket", "server", "aggregate", "memory", "command"]

SCAFFOLDING = re.compile(
    r"^(#ifdef __cplusplus\n.*\n#endif|#ifndef .*\n#define \w+_H|#include .*|#define PSLITE_API .*"
    r"|/\* -{4} .* -{4} \*/|#endif\n\Z)$",
    re.MULTILINE,
)
NAMES = re.compile(
    r"^#define (\w+)"  # a macro
    r"|^PSLITE_API [^(]*?(\w+)\("  # a function
    r"|^typedef [^(;{]*\(\*(\w+)\)"  # a pointer to one
    r"|^typedef (?:struct|enum|union) (\w+)",
    re.MULTILINE,
)
CONSTANT = re.compile(r"\b(PSLITE_\w+) =")


@dataclass
class Entry:
    comment: str
    code: str

    @property
    def names(self) -> list[str]:
        declared = ["".join(groups) for groups in NAMES.findall(self.code)]
        return declared or CONSTANT.findall(self.code)

    @property
    def anchor(self) -> str:
        return "-".join(self.names).lower()


def split_comment(text: str) -> tuple[str, str]:
    """The comment with which the text starts, without its marks, and the rest."""
    match = re.match(r"/\*(.*?)\*/\s*", text, re.DOTALL)
    if not match:
        return "", text
    return re.sub(r"^ \* ?", "", match[1], flags=re.MULTILINE).strip(), text[match.end() :]


def expand_statuses(entries: list[Entry]) -> list[Entry]:
    """Shows the list of statuses, and the enum that is made from it, as one plain enum."""
    kept = []
    for entry in entries:
        if entry.names == ["PSLITE_STATUS_LIST"]:
            rows = re.findall(r'X\((\w+), (\d+), "(.*)"\)', entry.code)
            lines = "".join(f"  {f'PSLITE_{n} = {v},':<25} /* {text} */\n" for n, v, text in rows)
            code = f"typedef enum pslite_status {{\n{lines}}} pslite_status;"
            kept.append(Entry(f"PSLITE_STATUS_LIST(X) lists each status as {entry.comment}", code))
        elif "PSLITE_STATUS_LIST" not in entry.code:
            kept.append(entry)
    return kept


def read(header: Path) -> tuple[str, list[Entry]]:
    introduction, text = split_comment(header.read_text())
    # A blank line inside a declaration is followed by an indented one.
    runs = re.split(r"\n\n+(?=\S)", SCAFFOLDING.sub("", text).strip())
    return introduction, expand_statuses([Entry(*split_comment(run.strip())) for run in runs])


def prose(text: str, anchors: dict[str, str], here: str = "") -> str:
    """A comment as Markdown, in which the interface's names are links."""

    def mark(match: re.Match[str]) -> str:
        if match["special"]:
            return "\\" + match[0]
        name = match[0].strip("`")
        anchor = anchors.get(re.split(r"[.(]", name)[0], here)
        return f"`{name}`" if anchor == here else f"[`{name}`](#{anchor})"

    word = r"\b[A-Za-z][A-Za-z0-9]*_\w+(\.\w+|\(X?\))?"
    return re.sub(rf"`[^`]+`|{word}|(?P<special>[*<\[])", mark, text)


def render(entry: Entry, anchors: dict[str, str]) -> list[str]:
    comment = prose(entry.comment, anchors, entry.anchor)
    if not entry.names:
        return [comment]
    title = "### " + ", ".join(f"`{name}`" for name in entry.names)
    return [title, f"```c\n{without_export_marks(entry.code)}\n```", comment]


def without_export_marks(code: str) -> str:
    def shift(declaration: re.Match[str]) -> str:
        return declaration[1].replace("\n" + " " * len("PSLITE_API "), "\n")

    return re.sub(r"^PSLITE_API ([^;]*;)", shift, code, flags=re.MULTILINE)


def page() -> str:
    others = sorted({path.stem for path in HEADERS.glob("*.h")} - {"pslite", *ORDER})
    sections = {name: read(HEADERS / f"{name}.h") for name in [*ORDER, *others]}
    anchors = {
        name: entry.anchor
        for _, entries in sections.values()
        for entry in entries
        for name in [*entry.names, *CONSTANT.findall(entry.code)]
    }
    parts = [
        "<!-- Written by scripts/reference.py. Edit the headers' comments, then run it. -->",
        "# C reference",
        prose(read(HEADERS / "pslite.h")[0], anchors),
        "`#include <pslite/pslite.h>` includes every header below. [Concepts](concepts.md) defines "
        "the terms,\nand [Embedding](embedding.md) explains ownership, threads and errors.",
    ]
    index = ["| header | functions |", "|---|---|"]
    body = []
    for name, (introduction, entries) in sections.items():
        functions = [m[2] for entry in entries for m in NAMES.finditer(entry.code) if m[2]]
        links = prose(", ".join(functions), anchors)
        index.append(f"| [{name}.h](#pslite{name}h) | {links} |")
        body += [f"## pslite/{name}.h", prose(introduction, anchors)]
        body += [part for entry in entries for part in render(entry, anchors)]
    return "\n\n".join(filter(None, [*parts, "\n".join(index), *body])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
