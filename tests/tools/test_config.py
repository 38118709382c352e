import json
import os
import re
from pathlib import Path

import pytest


@pytest.fixture
def config(build, run):
    return lambda *arguments, **settings: run(
        build / "bin/pslite", "config", *arguments, **settings
    )


def by_name(result):
    assert result.returncode == 0, result.stderr
    return {setting["name"]: setting for setting in json.loads(result.stdout)}


def test_it_lists_the_settings_of_the_reference_page(config):
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \|(?:[^|\n]*\|){3}$", page, re.MULTILINE)
    settings = by_name(config("--json"))
    assert list(settings) == documented
    assert all(setting["help"] in page for setting in settings.values())
    text = config().stdout
    assert "DMLC_ROLE=  (required, and not set)\n    This node's role." in text
    assert "PSLITE_THREADS=1  (default)" in text


def test_it_gives_the_source_of_each_value(config):
    settings = {"PSLITE_WINDOW": "1m", "DMLC_ENABLE_RDMA": 1, "RANK": 2, "WORLD_SIZE": 3}
    settings |= {"MASTER_ADDR": "head", "DMLC_NUM_SERVER": 1}
    found = {
        name: (setting["value"], setting["source"], setting["origin"])
        for name, setting in by_name(config("--json", "--changed", **settings)).items()
    }
    assert found["PSLITE_WINDOW"] == ("1MiB", "environment", None)
    assert found["PSLITE_VAN"] == ("rdma,tcp,zmq", "environment", "DMLC_ENABLE_RDMA")
    assert found["DMLC_ROLE"] == ("server", "launcher", "torchrun")
    assert "PSLITE_THREADS" not in found
    assert by_name(config("--json", "--changed")) == {}


def test_it_never_shows_the_token(config):
    for arguments in ((), ("--json",)):
        result = config(*arguments, PSLITE_TOKEN="sesame", PSLITE_TOKN="sesame")
        assert "(hidden)" in result.stdout
        assert "the nearest is PSLITE_TOKEN" in result.stderr
        assert "sesame" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (b'a"b\\c', 'a"b\\c'),
        (b"\xff" + "\xfc\u2603\U0001f600".encode(), "\ufffd\xfc\u2603\U0001f600"),
        (b"cut \xe2\x98", "cut \ufffd\ufffd"),
        (b"\xc0\xaf overlong", "\ufffd\ufffd overlong"),
        (b"\xed\xa0\x80 surrogate", "\ufffd\ufffd\ufffd surrogate"),
    ],
)
def test_json_holds_any_text(config, given, shown):
    settings = by_name(config("--json", PSLITE_TRACE=os.fsdecode(given)))
    assert settings["PSLITE_TRACE"]["value"] == shown
    assert list(settings) == list(by_name(config("--json")))


def test_a_wrong_value_or_argument_fails(config):
    result = config("--json", PSLITE_GPU_DIRECT="maybe")
    assert (result.returncode, result.stdout) == (1, "")
    assert "must be auto, off or require" in result.stderr
    assert config("--nonsense").returncode == config("extra").returncode == 2
