"""The record of what clang-tidy has passed hides no finding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[1] / "scripts/tidy_changed.py"
FILES = {
    ".clang-tidy": "{Checks: '-*,bugprone-macro-*', WarningsAsErrors: '*', HeaderFilterRegex: .}",
    "a.h": "#define NEXT(x) x + 1 // NOLINT\n#ifdef MORE\n#define LAST(x) x - 1\n#endif\n",
    "a.c": '#include "a.h"\nint f(int unused) { return 0; }\n',
}


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("a.h", "NOLINT", "a comment"),
        (".clang-tidy", "-*,", "-*,misc-*,"),
        ("compile_commands.json", "-c", "-DMORE -c"),
    ],
)
def test_a_change_after_a_pass_is_checked_until_it_passes(tmp_path, file, old, new):
    def tidy():
        environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = [sys.executable, SCRIPT, tmp_path]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    source = str(tmp_path / "a.c")
    entry = {"directory": str(tmp_path), "file": source, "command": f"clang -c {source}"}
    for name, text in {**FILES, "compile_commands.json": json.dumps([entry])}.items():
        (tmp_path / name).write_text(text)
    assert tidy().returncode == 0
    assert len(list(tmp_path.glob("cache/pslite/clang-tidy/*"))) == 1

    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new, 1))
    for _ in range(2):
        found = tidy()
        assert found.returncode == 1
        assert "-warnings-as-errors]" in found.stdout
