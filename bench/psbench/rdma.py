"""Finds an RDMA device for the RDMA cases, or runs them on Soft-RoCE in a VM."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .model import ROOT, Results, Series, Setup
from .plan import Plan, Selection, skip

VM = ROOT / "tests/vm/softroce-vm"
VM_SECONDS_PER_RUN = 30  # beyond the timed part; generous


def active_device() -> str | None:
    wanted = os.environ.get("PSLITE_RDMA_DEVICE") or "*"
    states = sorted(Path("/sys/class/infiniband").glob(f"{wanted}/ports/*/state"))
    return next((state.parents[2].name for state in states if "ACTIVE" in state.read_text()), None)


def command_for_vm(plan: Plan, setup: Setup, selection: Selection, output: str) -> str:
    settings = [f"{name}={value}" for name, value in os.environ.items() if is_tuning(name)]
    command = ["env", f"PYTHONPATH={ROOT / 'bench'}", *settings, sys.executable, "-m", "psbench"]
    command += ["--no-vm", "--no-report", "--build", str(setup.build), "--output", output]
    command += ["--cases", ",".join(case.name for case, _ in plan)]
    command += ["--subjects", ",".join({s.name for _, subjects in plan for s in subjects})]
    for option, value in (("--repeats", selection.repeats), ("--seconds", selection.seconds)):
        if value:
            command += [option, str(value)]
    return shlex.join(command)


def is_tuning(name: str) -> bool:
    """Whether a variable is a setting of the library that may be shown and passed on."""
    others = ("PSLITE_TOKEN", "PSLITE_TEST_")
    return name.startswith("PSLITE_") and not name.startswith(others)


def run_in_vm(plan: Plan, setup: Setup, selection: Selection) -> list[Series]:
    if not shutil.which("qemu-system-x86_64"):
        return skip(plan, "no RDMA device, and no qemu-system-x86_64 for Soft-RoCE")
    print("No RDMA device: starting a VM with Soft-RoCE", file=sys.stderr)
    limit = 120 + sum(
        len(subjects)
        * (selection.repeats or case.repeats)
        * ((selection.seconds or case.seconds) + VM_SECONDS_PER_RUN)
        for case, subjects in plan
    )
    with tempfile.TemporaryDirectory() as output:
        status = subprocess.call(
            [VM, command_for_vm(plan, setup, selection, output)],
            env={**os.environ, "VM_OUT": output, "VM_TIMEOUT": f"{limit:.0f}"},
            stdout=sys.stderr,
        )
        path = Path(output, "results.json")
        found = Results.load(path) if path.exists() else Results({})
    series = [
        found.find(case.name, s.name) or Series(case.name, s.name)
        for case, subjects in plan
        for s in subjects
    ]
    for one in series:
        if not (one.samples or one.failures or one.skipped):
            one.failures.append(f"the VM ended with status {status} before this run")
    return series
