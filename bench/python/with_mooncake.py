"""Times writes through Mooncake's transfer engine over TCP, between registered buffers."""

from multiprocessing.connection import Connection
from typing import Any

import writes

LOOPBACK = "127.0.0.1"


def check(status: int, what: str) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake failed to {what}, with the status {status}")


def start_engine(batch: writes.Batch) -> Any:
    # Importing starts threads, so it must come after the fork.
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    check(engine.initialize(LOOPBACK, "P2PHANDSHAKE", "tcp", ""), "start")
    check(engine.register_memory(batch.ctypes.data, batch.nbytes), "register a buffer")
    return engine


def receive(options: writes.Options, pipe: Connection) -> None:
    batch = options.new_batch()
    engine = start_engine(batch)
    pipe.send((f"{LOOPBACK}:{engine.get_rpc_port()}", writes.addresses_of(batch)))
    writes.answer_read_back(pipe, batch)


def send(options: writes.Options, pipe: Connection) -> None:
    batch = options.new_batch()
    engine = start_engine(batch)
    receiver, targets = pipe.recv()
    sources, sizes = writes.addresses_of(batch), [options.size] * options.values

    def write() -> None:
        check(engine.batch_transfer_sync_write(receiver, sources, targets, sizes), "write")

    writes.measure(options, batch, write, lambda: writes.read_back(pipe))


if __name__ == "__main__":
    writes.run_pair(send, receive)
