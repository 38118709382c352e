"""docs/failures.md says what the cases check."""

import importlib
from pathlib import Path

FOLDER = Path(__file__).parent


def test_every_case_has_its_row():
    page = (FOLDER.parents[1] / "docs/failures.md").read_text()
    modules = [importlib.import_module(f"faults.{path.stem}") for path in FOLDER.glob("test_*.py")]
    rows = [t.case.row() for m in modules for t in vars(m).values() if hasattr(t, "case")]
    assert len(rows) > 40
    assert [row for row in rows if row not in page] == []
