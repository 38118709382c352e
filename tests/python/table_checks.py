"""Trains tables beside PyTorch's sparse optimisers, in one process that holds whole jobs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from processes import job_settings

import pslite

ROWS, DIM = 300, 19
ADAGRAD = {"lr": 0.1, "lr_decay": 0.05, "initial_accumulator_value": 0.2, "eps": 1e-3}
ADAM = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-4}


class RowwiseAdagrad(torch.optim.Optimizer):
    """PyTorch has none."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        (group,) = self.param_groups
        (weight,) = group["params"]
        gradient = weight.grad.to_dense()
        sums = self.state[weight].setdefault("sums", torch.zeros(ROWS, 1, dtype=weight.dtype))
        sums += gradient.square().mean(dim=1, keepdim=True)
        weight.data -= group["lr"] * gradient / (sums.sqrt() + 1e-10)


OPTIMIZERS = [
    (pslite.SGD, torch.optim.SGD, {}),
    (pslite.Adagrad, torch.optim.Adagrad, {}),
    (pslite.Adagrad, torch.optim.Adagrad, ADAGRAD),
    (pslite.RowwiseAdagrad, RowwiseAdagrad, {"lr": 0.1}),
    (pslite.Adam, torch.optim.SparseAdam, {}),
    (pslite.Adam, torch.optim.SparseAdam, ADAM),
]


def start(count, **settings):
    settings = job_settings(count, **settings)
    with ThreadPoolExecutor(count) as threads:
        ranks = range(count)
        nodes = list(threads.map(lambda rank: pslite.start(PSLITE_RANK=rank, **settings), ranks))
    for node in nodes:
        node.aggregate()
    return nodes


def train(nodes, name, case, dtype, mode):
    """Returns the table's rows. Some batches are so small that a server gets none of their ids.
    Outside rounds, the workers take turns."""
    ours, theirs, arguments = case
    options = {"dtype": dtype, "init": pslite.Normal(seed=3), "optimizer": ours(**arguments)}
    tables = [node.table(name, dim=DIM, **options) for node in nodes]
    first_rows = tables[0].pull(range(ROWS), create=False).wait()
    local = torch.nn.Embedding.from_pretrained(torch.tensor(first_rows), freeze=False, sparse=True)
    optimizer = theirs(local.parameters(), **arguments)
    random = torch.Generator().manual_seed(1)
    for step, count in enumerate([200, 1, 0, 2, 200, 1, 50, 200]):
        if step == 4:
            optimizer.param_groups[0]["lr"] /= 2
            for table in tables:
                table.lr /= 2
        ids = torch.randint(ROWS, (count,), generator=random)
        gradients = torch.randn(count, DIM, generator=random, dtype=dtype)
        optimizer.zero_grad()
        local(ids).backward(gradients / len(nodes) if mode == "average" else gradients)
        optimizer.step()
        if mode == "push":
            tables[step % len(tables)].push(ids, gradients).wait()
            continue
        shares = zip(ids.tensor_split(len(nodes)), gradients.tensor_split(len(nodes)), strict=True)
        tickets = [
            table.push_round(*share, average=mode == "average")
            for table, share in zip(tables, shares, strict=True)
        ]
        for ticket in tickets:
            ticket.wait()
    rows = tables[-1].pull(torch.arange(ROWS), torch.empty(ROWS, DIM, dtype=dtype)).wait()
    tolerance = 2e-6 if dtype == torch.float32 else 1e-13
    torch.testing.assert_close(rows, local.weight.data, rtol=tolerance, atol=tolerance)
    assert not np.allclose(rows, first_rows, rtol=0, atol=1e-3)
    return rows


def check_16_bit_rows(node):
    """The servers keep float32, so steps that are too small for the type still add up."""
    for dtype in torch.float16, torch.bfloat16:
        table = node.table(str(dtype), dim=DIM, dtype=dtype, optimizer=pslite.SGD(lr=2**-14))
        ones = torch.ones(2, DIM, dtype=dtype)
        table.fill([1, 2], ones)
        for _ in range(128):
            table.push(torch.tensor([1, 1], dtype=torch.int32), ones)
        rows = table.pull([1, 2], torch.empty_like(ones)).wait()
        assert rows.tolist() == [[1 - 2**-6] * DIM, [1] * DIM]


def main():
    torch.set_num_threads(1)
    alone, three = start(1), start(3, PSLITE_THREADS=2)
    for index, case in enumerate(OPTIMIZERS):
        rows = [train(nodes, f"a{index}", case, torch.float32, "push") for nodes in (alone, three)]
        assert torch.equal(*rows)
        train(three, f"b{index}", case, torch.float64, "push")
        train(three, f"c{index}", case, torch.float32, "sum")
        train(three, f"d{index}", case, torch.float64, "average")
        train(alone, f"e{index}", case, torch.float32, "average")
    check_16_bit_rows(three[0])
    print("all checks passed")


if __name__ == "__main__":
    main()
