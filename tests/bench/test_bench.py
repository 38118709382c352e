"""The benchmark's arithmetic, and a brief real run. Nothing here depends on speed."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from psbench import plan, table
from psbench.cases import CASES
from psbench.model import ROOT, MeasurementError, Results, Series, Setup, Work
from psbench.paths import over_long_path
from psbench.scenarios import scenario
from psbench.subjects import read_sample

BY_NAME = {case.name: case for case in CASES}


@pytest.fixture
def bench(build, tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "psbench", "--build", build, "--output", tmp_path]
        return subprocess.run(
            [*command, "--no-vm", "--seconds", "0.02", "--repeats", "1", *options],
            env={**os.environ, "PYTHONPATH": str(ROOT / "bench")},
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


def results_of(case, key, values):
    series = [Series(case, name, [{key: v} for v in runs]) for name, runs in values.items()]
    return Results({}, series)


def verdicts(results, name):
    found = [table.judge(results, BY_NAME[name], target) for target in BY_NAME[name].targets]
    return {(v.target.subject, v.target.references[0]): (v.ratio, v.word) for v in found}


def test_every_target_compares_subjects_that_are_measured():
    assert len(BY_NAME) == len(CASES)
    for case in CASES:
        for target in case.targets:
            other = BY_NAME[target.reference_case or case.name]
            assert target.subject in {subject.name for subject in case.subjects}
            assert set(target.references) <= {subject.name for subject in other.subjects}


def test_a_lower_latency_is_a_higher_speed():
    medians = {"tcp": [10, 99, 9], "ps-lite": [100], "bare-socket": [5]}
    found = verdicts(results_of("round-trip", "p50_us", medians), "round-trip")
    assert found["tcp", "ps-lite"] == (10, "met")
    assert found["tcp", "bare-socket"] == (0.5, "MISSED")
    assert found["shm", "ps-lite"] == (None, "not measured")


def test_each_round_is_compared_with_itself():
    runs = {"tcp": [10, 40, 30], "bare-socket": [10, 40, 10]}
    found = verdicts(results_of("push-1MiB", "gbps", runs), "push-1MiB")
    assert found["tcp", "bare-socket"] == (1, "met")


def test_the_best_reference_counts():
    medians = {"rdma/registered": [4], "ib_write_bw": [4], "ib_read_bw": [8]}
    found = verdicts(results_of("rdma-push-1MiB", "gbps", medians), "rdma-push-1MiB")
    assert list(found.values()) == [(0.5, "MISSED")]


def test_a_cell_has_the_median_and_the_spread():
    (series,) = results_of("any", "gbps", {"tcp": [22, 20, 17]}).series
    assert table.cell(series, "gbps") == "20.0 (25%)"


def test_repeats_are_interleaved_and_take_turns_to_start():
    selection = plan.Selection(cases=["push-1MiB"], vans=["shm", "tcp"], subjects=["shm", "tcp"])
    runs = plan.interleave(plan.choose(CASES, selection), 2)
    assert [subject.name for _, subject in runs] == ["shm", "tcp", "tcp", "shm"]


def test_the_rates_of_workers_add_up():
    line = '{"ops_per_s": 500, "p50_us": 7, "verified": true, "servers": {"doorbells": 2}}\n'
    sample = read_sample(line * 2, Work("pushpull", 1000, 1, workers=2))
    assert sample == {"ops_per_s": 1000, "gbps": 0.016, "p50_us": 7, "servers.doorbells": 2}


@pytest.mark.parametrize(
    "output",
    [
        "",
        "{broken",
        '{"van": "shm", "ops_per_s": 1, "verified": false}',
        '{"van": "tcp", "ops_per_s": 1, "verified": true}',
    ],
)
def test_a_doubtful_figure_is_refused(output):
    with pytest.raises(MeasurementError):
        read_sample(output, Work("push", 4, 1), "shm")


@pytest.mark.parametrize("baseline", ["memcpy", "socket", "zmq"])
@pytest.mark.parametrize("mode", ["push", "pull", "pushpull"])
@pytest.mark.parametrize("size", ["12", "300004"])
def test_a_baseline_moves_the_right_values(build, baseline, mode, size):
    command = [build / f"bin/bare-{baseline}", "--mode", mode, "--size", size, "--inflight", "5"]
    record = json.loads(subprocess.check_output([*command, "--seconds", "0.02"], timeout=120))
    assert record["verified"] is True and record["ops_per_s"] > 0


def test_a_run_gives_tables_json_and_a_plot(bench, build, tmp_path):
    """pslite-throughput stands in for the ps-lite program, whose options it has."""
    stand_in = build / "bin/pslite-throughput"
    result = bench("--cases", "push-64KiB,bandwidth-16KiB", "--vans", "shm", "--ps-lite", stand_in)
    assert result.returncode == 0, result.stderr
    results = Results.load(tmp_path / "results.json")
    for subject in ("shm", "shm/library", "bare-memcpy", "ucx-shm", "ps-lite"):
        assert results.median("push-64KiB", subject, "gbps") > 0
    for title in ("heap buffers", "library buffers", "baselines", "Targets"):
        assert title in result.stdout
    assert "not measured" not in result.stdout
    texts = set(ElementTree.parse(tmp_path / "bandwidth.svg").getroot().itertext())
    assert {"pslite shm, heap buffers", "ps-lite", "16 KiB"} <= texts


def test_a_figure_beyond_its_bound_is_missed():
    results = results_of("idle", "cpu_percent", {"shm": [0.5], "tcp": [1.5]})
    rows = [row.split() for row in table.bounds(results, CASES).splitlines() if "idle" in row]
    assert [(row[3], row[-2]) for row in rows] == [("shm", "met"), ("tcp", "MISSED")]


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("footprint", "server_kib"),
        ("handlers", "ops_per_s"),
        ("overlap", "finished_percent"),
        ("passing", "small_percent"),
        ("priority", "urgent_percent"),
        ("publish", "of_plain"),
        ("sparse", "seconds"),
        ("transfer", "server_peak_gib"),
    ],
)
def test_a_scenario_is_verified_and_gives_its_figure(build, name, figure):
    work = Work("push", 40000, 2, servers=2, program=f"scenario-{name}")
    assert figure in scenario("tcp").measure(Setup(build), work, 0.02)


@pytest.mark.parametrize(
    "name", ["replicated-sparse", pytest.param("join-pause", marks=pytest.mark.full)]
)
def test_the_load_on_summing_servers_is_verified(build, name):
    case = BY_NAME[name]
    work = replace(case.work, size=4096 if name == "replicated-sparse" else 1 << 20, inflight=2)
    assert case.metric.key in case.subjects[0].measure(Setup(build), work, 0.02)


@pytest.mark.parametrize("van", ["tcp", "zmq"])
def test_values_cross_a_long_path_intact(build, van):
    subject, setup = over_long_path(van), Setup(build)
    if lack := subject.lack(setup):
        pytest.skip(lack)
    work = Work("pushpull", 12 << 20, 1, program="scenario-transfer")
    assert subject.measure(setup, work, 0.02)["round_trip_us"] >= 40_000


def test_the_baseline_on_libfabric_moves_the_right_values(build):
    command = [build / "bin/bare-fabric", "--mode", "pushpull", "--size", "300004"]
    output = subprocess.check_output([*command, "--seconds", "0.02"], timeout=120)
    assert json.loads(output)["verified"] is True


def test_a_failed_run_is_shown_and_fails_the_command(bench):
    options = ["--cases", "push-64KiB", "--subjects", "bare-memcpy,ps-lite"]
    result = bench(*options, "--ps-lite", "/bin/false")
    assert result.returncode == 1
    assert "FAILED" in result.stdout and "false ended with status 1" in result.stderr


def test_an_unknown_name_lists_the_known_ones(bench):
    result = bench("--vans", "udp")
    assert result.returncode == 2
    assert "udp is none of: shm, tcp, zmq, rdma" in result.stderr
