"""Tests of the `pslite` command, whose source is in tools/."""
