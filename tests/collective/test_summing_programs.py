"""`pslite serve`, the logistic regression example, and the summing server's benchmark."""

import bz2
import math
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
from commands import no_inherited_job, pslite  # noqa: F401
from ports import held_port

ROOT = Path(__file__).resolve().parents[2]
SERVE_OR_WORK = 'if [ "$DMLC_ROLE" = worker ]; then exec "$0"; else exec "$@"; fi'


@pytest.fixture
def command(request):
    return request.getfixturevalue("pslite")


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ([], 60),
        (["--rule", "average", "--fixed-order"], 15),
        (["--rule=assign", "--in-pieces"], 30),
    ],
)
def test_serve_sums_for_workers_with_no_server_code(command, build, options, stored):
    serve = [build / "bin/pslite", "serve", "--app", 7, "--type", "int32", *options]
    client = build / "tests/bin/collective_client"
    job = command("run", "-s", 2, "-w", 2, "--", "sh", "-c", SERVE_OR_WORK, client, *serve)
    assert job.returncode == 0, job.stderr
    assert job.stdout.splitlines() == [f"stored {stored}, sum 30"] * 2


def test_serve_may_be_the_last_task_of_a_launch(build):
    client = [build / "tests/bin/collective_client"]
    serve = [build / "bin/pslite", "serve", "--app", "7", "--type", "int32"]
    with held_port() as port:
        launch = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "DMLC_NUM_SERVER": "1"}
        launch |= {"DMLC_PS_ROOT_PORT": str(port), "PSLITE_START_TIMEOUT": "60"}
        tasks = [
            subprocess.Popen(command, env={**os.environ, **launch, "RANK": str(task)})
            for task, command in enumerate([client, client, serve])
        ]
        assert [task.wait() for task in tasks] == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--type", "float8"], 2, "one of: float32 float64 float16 bfloat16 int32"),
        (["--rule", "max"], 2, "one of: add average assign"),
        (["--app", "-1"], 2, "--app takes"),
        (["extra"], 2, "options only"),
        ([], 1, "DMLC_NUM_SERVER"),
    ],
)
def test_serve_says_what_is_wrong(command, options, status, words):
    result = command("serve", *options)
    assert result.returncode == status
    assert words in result.stderr


@pytest.mark.parametrize("role", ["worker", " Joint"])
def test_serve_refuses_to_be_a_worker_before_it_looks_for_the_job(command, monkeypatch, role):
    monkeypatch.setenv("DMLC_ROLE", role)
    result = command("serve")
    assert result.returncode == 1
    assert "only serves" in result.stderr


def make_examples(count):
    """Sparse examples whose labels follow a hidden linear model, with noise."""
    draw = random.Random(1)
    truth = [draw.gauss(0, 2) for _ in range(120)]
    examples = []
    for _ in range(count):
        features = {i + 1: draw.randrange(1, 9) / 4 for i in sorted(draw.sample(range(120), 6))}
        margin = sum(truth[i - 1] * value for i, value in features.items())
        examples.append((int(margin + draw.gauss(0, 1) > 0), features))
    return examples


EXAMPLES = make_examples(321)  # the last batch has one, so a worker has none


def loss_of_a_single_process(examples, epochs, batch=64, rate=0.5):
    weights, squares = {}, {}
    rows = [(label, {**features, "bias": 1}) for label, features in examples]

    def chance(features):
        return 1 / (1 + math.exp(-sum(weights.get(i, 0) * x for i, x in features.items())))

    for start in [*range(0, len(rows), batch)] * epochs:
        gradient = {}
        for label, features in rows[start : start + batch]:
            for i, x in features.items():
                gradient[i] = gradient.get(i, 0) + (chance(features) - label) * x
        for i, slope in gradient.items():
            squares[i] = squares.get(i, 0) + slope**2
            weights[i] = weights.get(i, 0) - rate * slope / (1 + math.sqrt(squares[i]))
    return -sum(math.log(chance(x) if y else 1 - chance(x)) for y, x in rows) / len(rows)


def tidy(examples):
    return "".join(
        f"{2 * label - 1:+} {' '.join(f'{i}:{x}' for i, x in features.items())}\n"
        for label, features in examples
    )


def untidy(examples):
    """With a byte order mark, CRLF, comments, blank lines, tabs, and reversed indices from 0."""
    lines = ["\ufeff# saved by hand", ""]
    for label, features in examples:
        pairs = "\t".join(f"{i - 1}:{x:e}" for i, x in reversed(features.items()))
        lines += [f" {label}.0 qid:3  {pairs} # 9:9", " "]
    return "\r\n".join(lines[:-1])


@pytest.fixture
def train(command, build, tmp_path):
    def run(content, *nodes):
        path = tmp_path / "data.svm"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return command("run", *nodes, "--", build / "bin/logistic", "--epochs", 5, path)

    return run


@pytest.mark.parametrize(
    ("content", "nodes"),
    [
        pytest.param(tidy(EXAMPLES), ["-s", 2, "-w", 2], id="tidy"),
        pytest.param(untidy(EXAMPLES), ["-s", 2, "-w", 2], id="untidy"),
        pytest.param(tidy(EXAMPLES).replace("\n", "\r"), ["-j", 1], id="CR alone, one node"),
    ],
)
def test_logistic_regression_reaches_the_loss_of_a_single_process(train, content, nodes):
    job = train(content, *nodes)
    assert job.returncode == 0, job.stderr
    loss = float(re.search(r"^321 examples: loss (\S+),", job.stdout, re.MULTILINE)[1])
    assert loss == pytest.approx(loss_of_a_single_process(EXAMPLES, 5), abs=1e-5)
    assert loss < 0.25


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("2 1:1", '"2" is no label'),
        ("0 1:1", '"0" is ambiguous'),
        ("1 3:0,5", '"3:0,5" has no finite number'),
        ("1 3:nan", '"3:nan" has no finite number'),
        ("1 -3:1", '"-3:1" is not index:value'),
        ("1 1:1 \x1b[2J", r'"\x1b[2J" is not index:value'),
        ("1 18446744073709551616:1", '"18446744073709551616:1" has too large an index'),
        ("1 4:1 2:1 4:2", '"4" is the index of two values'),
    ],
)
def test_a_bad_line_is_reported_with_its_number(train, line, words):
    job = train(f"# comment\r\n\r\n-1 1:1\r\n{line}\r\n1 2:1\r\n", "-j", 1)
    assert job.returncode == 1
    assert f"data.svm:4: {words}" in job.stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        ("# nothing\n", "no examples"),
        ("1 1:1\n".encode("utf-16"), "not plain text"),
        (bz2.compress(b"1 1:1\n"), "not plain text"),
    ],
    ids=["missing", "empty", "UTF-16", "packed"],
)
def test_a_file_that_cannot_be_used_ends_the_job(train, content, words):
    job = train(content, "-s", 1, "-w", 2)
    assert job.returncode == 1
    assert words in job.stderr


def test_the_benchmark_prints_every_part(build):
    small = ["--bytes=2000000", "--keys=5000", "--repeats=1", "--jobs=1", "--vans=tcp"]
    result = subprocess.run(
        [ROOT / "bench/aggregate/run", "--build", build, *small],
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    assert "| portable bfloat16 |" in result.stdout
    assert "| pull | tcp |" in result.stdout
    share = re.search(r"^\| 1% set \| tcp .*\| ([\d.]+)% \| 4", result.stdout, re.MULTILINE)[1]
    assert 0 < float(share) < 3
