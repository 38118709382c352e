"""Times the steps on a sparse nn.Embedding with PyTorch's Adagrad. The table is in this process
(local), or in a parameter server on torch.distributed.rpc (rpc-shm, rpc-tcp)."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from typing import Any

import steps
import torch
from steps import Array
from torch import nn
from torch.distributed import rpc


class Table:
    def __init__(self, rows: int) -> None:
        weight = torch.empty(rows, steps.WIDTH).normal_(std=steps.INITIAL_STD)
        self.embedding = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
        self.weight: torch.Tensor = self.embedding.weight
        self.optimizer = torch.optim.Adagrad([self.weight], steps.LEARNING_RATE)

    def read(self, ids: Array) -> Array:
        return self.weight.detach().numpy()[ids]

    def step(self, ids: Array, gradients: Array) -> Array:
        rows: torch.Tensor = self.embedding(torch.from_numpy(ids))
        rows.backward(torch.from_numpy(gradients))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rows.detach().numpy()


def measure_local(rows: int, seconds: float) -> None:
    """Reports the faster of one thread and PyTorch's default number of threads."""
    table = Table(rows)
    work = steps.Steps(rows, table.read)
    times = {}
    for threads in {1, torch.get_num_threads()}:
        torch.set_num_threads(threads)
        times[threads] = work.milliseconds(table.step, seconds)
    best = min(times, key=times.__getitem__)
    work.report(times[best], threads=best)


served: Table  # only in the server's process


def pull(ids: torch.Tensor) -> torch.Tensor:
    return served.weight.detach().index_select(0, ids)


def push(ids: torch.Tensor, gradients: torch.Tensor) -> None:
    served.weight.grad = torch.sparse_coo_tensor(ids[None], gradients, served.weight.shape)
    served.optimizer.step()


def join(name: str, rank: int, van: str, folder: str) -> None:
    """Without a choice, TensorPipe takes shared memory between the processes of a host."""
    choice: dict[str, Any] = {"_transports": ["uv"], "_channels": ["basic"]} if van == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/meeting", **choice)
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def serve(rows: int, van: str, folder: str) -> None:
    global served
    served = Table(rows)
    join("server", 0, van, folder)
    rpc.shutdown()


def call(function: Callable[..., object], *arrays: Array) -> Any:
    return rpc.rpc_sync("server", function, tuple(map(torch.from_numpy, arrays)))


def remote_step(ids: Array, gradients: Array) -> Array:
    rows: Array = call(pull, ids).numpy()
    call(push, ids, gradients)
    return rows


def measure_rpc(rows: int, seconds: float, van: str) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        server = fork.Process(target=serve, args=(rows, van, folder), daemon=True)
        server.start()
        join("worker", 1, van, folder)
        work = steps.Steps(rows, lambda ids: call(pull, ids).numpy())
        work.report(work.milliseconds(remote_step, seconds))
        rpc.shutdown()
        server.join()


def main() -> None:
    options = steps.read_options(__doc__, "local", "rpc-shm", "rpc-tcp")
    if options.kind == "local":
        measure_local(options.rows, options.seconds)
    else:
        measure_rpc(options.rows, options.seconds, options.kind.removeprefix("rpc-"))


if __name__ == "__main__":
    main()
