"""Times writes through NIXL's UCX back end, between registered buffers."""

import os
from multiprocessing.connection import Connection
from typing import Any

import writes


def start_agent(name: str, batch: writes.Batch) -> Any:
    # Importing starts threads, so it must come after the fork.
    from nixl_cu12 import nixl_agent, nixl_agent_config

    # The sender polls for itself, so a progress thread would only compete with it.
    config = nixl_agent_config(backends=["UCX"], enable_prog_thread=name == "receiver")
    agent = nixl_agent(name, config)
    agent.register_memory([(batch.ctypes.data, batch.nbytes, 0, "")], "DRAM")
    return agent


def receive(options: writes.Options, pipe: Connection) -> None:
    batch = options.new_batch()
    agent = start_agent("receiver", batch)
    pipe.send((agent.get_agent_metadata(), writes.addresses_of(batch)))
    writes.answer_read_back(pipe, batch)


def send(options: writes.Options, pipe: Connection) -> None:
    batch = options.new_batch()
    agent = start_agent("sender", batch)
    metadata, targets = pipe.recv()
    receiver = agent.add_remote_agent(metadata)
    local, remote = (
        agent.get_xfer_descs([(address, options.size, 0) for address in addresses], "DRAM")
        for addresses in (writes.addresses_of(batch), targets)
    )
    # Preparing the transfer once is NIXL's fastest way to repeat it.
    transfer = agent.initialize_xfer("WRITE", local, remote, receiver)

    def write() -> None:
        state = agent.transfer(transfer)
        while state == "PROC":
            state = agent.check_xfer_state(transfer)
        if state != "DONE":
            raise RuntimeError("NIXL failed to write")

    writes.measure(options, batch, write, lambda: writes.read_back(pipe))
    transfer.release()
    agent.remove_remote_agent(receiver)


if __name__ == "__main__":
    writes.run_pair(send, receive)
    os._exit(0)  # the exit handlers of NIXL's libraries crash
