"""The recipes of docs/deployment.md whose servers are restarted. Their command lines, settings and
checks of readiness come from that page. The tests play the part of Kubernetes or systemd."""

import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
from faults.load import PSLITE, PUSHES, Load
from faults.process import PATIENCE, wait_until

PAGE = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
# These name a host or a file of the real deployment.
LOCAL_SETTINGS = ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "PSLITE_TOKEN_FILE")


def block_with(words):
    (block,) = (b for b in re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL) if words in b)
    return block


class Kubernetes:
    manifest = block_with("kind: StatefulSet")
    settings = re.findall(r'^  ((?:DMLC|PSLITE)_\w+): "?([^"\n]+)', manifest, re.MULTILINE)

    def start_server(self, load):
        """Returns a function that waits until the server is ready. Each pod has its own /tmp."""
        manifest = self.manifest.replace("/tmp", str(load.job.folder()))
        lists = re.findall(r"command: \[(.*)\]", manifest.partition("kind: StatefulSet")[2])
        command, probe = (words.split(", ") for words in lists)
        assert command[0] == "pslite"
        load.serve(command=[PSLITE, *command[1:]], DMLC_ROLE=None)
        return lambda: wait_until(lambda: subprocess.call(probe) == 0, "the pod is ready")


class Systemd:
    unit = block_with("Type=notify")
    settings = re.findall(r"(\w+)=(.*)", block_with("PSLITE_TOKEN_FILE=/etc/pslite/token"))

    def start_server(self, load):
        path = str(load.job.folder() / "notify")
        listener = load.job.cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        listener.bind(path)
        listener.settimeout(PATIENCE)
        arguments = shlex.split(re.search(r"ExecStart=/usr/local/bin/pslite (.*)", self.unit)[1])
        load.serve(command=[PSLITE, *arguments], DMLC_ROLE=None, NOTIFY_SOCKET=path)

        def await_ready():
            assert listener.recv(100) == b"READY=1"

        return await_ready


@pytest.mark.parametrize(
    "system",
    [Kubernetes(), pytest.param(Systemd(), marks=pytest.mark.full)],
    ids=["kubernetes", "systemd"],
)
def test_restarts_lose_nothing(job, system):
    settings = {name: value for name, value in system.settings if name not in LOCAL_SETTINGS}
    servers = int(settings.pop("DMLC_NUM_SERVER"))
    load = Load(job, servers, **settings | {"DMLC_NUM_WORKER": 2})
    first_servers = [system.start_server(load) for _ in range(servers)]
    load.start(PUSHES)
    for await_ready in first_servers:
        await_ready()

    for old in list(load.servers):
        load.terminate(old)
        old.await_exit()
        system.start_server(load)()
    load.settle()
    load.restart_scheduler()
    load.settle()
    system.start_server(load)()
    assert len(load.settle()["servers"]) == servers + 1
    load.kill(load.servers[0])
    system.start_server(load)()
    load.finish()
