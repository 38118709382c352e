"""Reads examples out of the manual, so that what is tested is what users copy."""

import re

from install.abi import ROOT


def blocks(page, heading=None):
    """The (language, text) of each fenced block of a page in docs/, or of one of its sections."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = re.split(rf"^#+ {re.escape(heading)}\n", text, flags=re.MULTILINE)[1]
        text = re.split(r"^#+ ", text, flags=re.MULTILINE)[0]
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
