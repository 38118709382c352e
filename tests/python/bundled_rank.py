"""One node of a job on each van, in a process that also uses pyzmq and PyTorch.

usage: bundled_rank.py local|global MODULE...

Imports the modules in that order, with RTLD_LOCAL or RTLD_GLOBAL. The scheduler of each van's job
listens one port above the last one. Prints the version of pyzmq's ZeroMQ, and the memory map.
"""

import importlib
import os
import sys
from pathlib import Path

VANS = ("zmq", "tcp", "shm")


def pass_a_message(zmq):
    """With CURVE, so that pyzmq's libsodium works too."""
    with zmq.Context() as context, context.socket(zmq.PULL) as receiver:
        receiver.curve_server = True
        public_key, receiver.curve_secretkey = zmq.curve_keypair()
        port = receiver.bind_to_random_port("tcp://127.0.0.1")
        with context.socket(zmq.PUSH) as sender:
            sender.curve_publickey, sender.curve_secretkey = zmq.curve_keypair()
            sender.curve_serverkey = public_key
            sender.connect(f"tcp://127.0.0.1:{port}")
            sender.send(b"hello")
            assert receiver.recv() == b"hello"


def main(scope, *order):
    if scope == "global":
        sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
    modules = {name: importlib.import_module(name) for name in order}
    pslite, torch, zmq = modules["pslite"], modules["torch"], modules["zmq"]
    for port, van in enumerate(VANS, int(os.environ["DMLC_PS_ROOT_PORT"])):
        with pslite.start(PSLITE_VAN=van, DMLC_PS_ROOT_PORT=port) as node:
            node.aggregate()
            pass_a_message(zmq)
            count, numbers = node.count(), torch.arange(300_000.0)
            tensor = numbers * (node.rank() + 1)
            node.group().all_reduce(tensor).wait()
            assert torch.equal(tensor, numbers * sum(range(count + 1)))
            assert node.peer(pslite.Role.SERVER, (node.rank() + 1) % count).van == van
            node.barrier()
    print(zmq.zmq_version())
    print(Path("/proc/self/maps").read_text())


if __name__ == "__main__":
    main(*sys.argv[1:])
