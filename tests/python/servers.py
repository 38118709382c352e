"""A job whose servers are processes that a test can kill and restart."""

import os
import subprocess
import time

from processes import PATIENCE, job_settings


class Job:
    """`pslite serve` processes, and workers in this process."""

    def __init__(self, pslite, installed):
        self._pslite, self._installed = pslite, installed
        self.servers, self._processes, self._nodes = {}, [], []

    def start(self, servers, *options, command=None, **settings):
        self.settings = job_settings(
            1, DMLC_ROLE="worker", DMLC_NUM_SERVER=servers, PSLITE_JOB_ID="test", **settings
        )
        for rank in range(servers):
            self.serve(rank, *options, command=command)
        self.node = self._pslite.start(**self.settings, PSLITE_RANK=0)
        self._nodes.append(self.node)
        return self.node

    def serve(self, rank, *options, command=None):
        settings = self.settings | {"DMLC_ROLE": "server", "PSLITE_RANK": rank}
        self.servers[rank] = subprocess.Popen(
            command or [self._installed / "pslite", "serve", *options],
            env=os.environ | {name: str(value) for name, value in settings.items()},
        )
        self._processes.append(self.servers[rank])

    def restart(self, rank, **how):
        self.servers[rank].kill()
        self._await_server(rank, "lost", 0)
        self.serve(rank, **how)
        self._await_server(rank, "alive", 1)

    def _await_server(self, rank, *wanted):
        deadline = time.monotonic() + PATIENCE
        while True:
            peer = self.node.peer(self._pslite.Role.SERVER, rank)
            if (peer.state, peer.incarnation) == wanted:
                return
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for node in self._nodes:
            node.leave()
