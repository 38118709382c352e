"""What ps-lite's interface costs beside the C handlers that take whole values.

usage: cost.py BUILD_FOLDER [VANS [SECONDS [OPTION...]]]

The options go to both programs; the default is pushes of 1 MiB. The jobs run together but take
turns of 40 ms, so that a machine whose speed wanders treats them all alike.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

TURN = 0.04
SUBJECTS = {
    "ps/ps.h": ["ps-throughput"],
    "--handler whole": ["pslite-throughput", "--handler", "whole"],
    "--handler take": ["pslite-throughput", "--handler", "take"],
}

Job = list[subprocess.Popen[str]]


def start(stack: contextlib.ExitStack, command: list[str], van: str) -> Job:
    holder = stack.enter_context(socket.socket())  # keeps the port for the scheduler
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    settings = {"DMLC_NUM_SERVER": "1", "DMLC_NUM_WORKER": "1", "PSLITE_VAN": van}
    settings |= {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": str(port)}
    job = []
    for role in ("scheduler", "server", "worker"):
        environment = {**os.environ, **settings, "DMLC_ROLE": role}
        node = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        job.append(stack.enter_context(node))
        stack.callback(node.kill)
    return job


def tell(job: Job, number: signal.Signals) -> None:
    for node in job:
        node.send_signal(number)


def rates(programs: Path, van: str, options: list[str]) -> list[float]:
    with contextlib.ExitStack() as stack:
        jobs = [
            start(stack, [str(programs / name), *rest, *options], van)
            for name, *rest in SUBJECTS.values()
        ]
        for job in jobs:
            tell(job, signal.SIGSTOP)
        for job in itertools.cycle(jobs):
            if all(other[-1].poll() is not None for other in jobs):
                break
            tell(job, signal.SIGCONT)
            time.sleep(TURN)
            tell(job, signal.SIGSTOP)
        if any(job[-1].returncode for job in jobs):
            sys.exit("a worker failed")
        return [json.loads(job[-1].communicate()[0])["ops_per_s"] * len(jobs) for job in jobs]


def main(build: str, vans: str = "shm,tcp,zmq", seconds: str = "6", *options: str) -> None:
    for van in vans.split(","):
        ps_rate, *others = rates(
            Path(build) / "bin", van, ["--json", "--seconds", seconds, *options]
        )
        names = list(SUBJECTS)[1:]
        ratios = (
            f"{ps_rate / rate:.2f} of {name}" for name, rate in zip(names, others, strict=True)
        )
        print(f"{van}: {ps_rate:.0f} requests/s, {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
