"""Runs the cases side by side, since they mostly wait, and prints the table of their results."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite(
    "faults.process", "faults.job", "faults.chaos", "faults.load", "faults.checker"
)

_results = {}  # for each case, what came of it on each van


def _case_of(item):
    return getattr(getattr(item, "function", None), "case", None)


def _is_skipped(item):
    needs_full = item.get_closest_marker("full") and not os.environ.get("PSLITE_TEST_FULL")
    return needs_full or item.get_closest_marker("skip")


@pytest.fixture(scope="module")
def runs(request):
    """A future for each selected case of the module."""
    items = [
        item
        for item in request.session.items
        if _case_of(item) and item.module is request.module and not _is_skipped(item)
    ]
    pool = ThreadPoolExecutor(int(os.environ.get("PSLITE_TEST_JOBS") or 4))
    yield {item: pool.submit(_case_of(item).run, item.callspec.params["van"]) for item in items}
    pool.shutdown(cancel_futures=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if call.when == "call" and _case_of(item):
        _results.setdefault(_case_of(item), {})[item.callspec.params["van"]] = report.outcome


def pytest_terminal_summary(terminalreporter):
    if not _results:
        return
    terminalreporter.section("what happens when")
    terminalreporter.line("| When | What happens | Tried on |\n|---|---|---|")
    for case, outcomes in _results.items():
        vans = (
            van if outcome == "passed" else f"{van} {outcome.upper()}"
            for van, outcome in outcomes.items()
        )
        terminalreporter.line(f"{case.row()} {', '.join(vans)} |")
