"""Trains a classifier of scikit-learn's handwritten digits, with gradients averaged by pslite.

pip install torch scikit-learn .
torchrun --nproc-per-node 2 examples/torch/digits.py
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pslite.torch

HELD_OUT = 297


def train(epochs: int, device: torch.device, use_pslite: bool) -> tuple[nn.Module, float]:
    """Returns the network, and its accuracy on digits that it has not seen."""
    pixels, labels = load_digits(return_X_y=True)
    images, digits = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    examples = TensorDataset(images[HELD_OUT:], digits[HELD_OUT:])
    sampler = DistributedSampler[tuple[torch.Tensor, ...]](examples)
    loader = DataLoader(
        examples, 32, sampler=sampler, num_workers=1, multiprocessing_context="fork"
    )

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10)).to(device)
    model = DistributedDataParallel(network)
    if use_pslite:
        pslite.torch.attach(model)  # the only change to an ordinary script
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch, truth in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(batch.to(device)), truth.to(device)).backward()
            optimiser.step()

    guesses = network(images[:HELD_OUT].to(device)).argmax(1).cpu()
    return network, (guesses == digits[:HELD_OUT]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier of handwritten digits.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--cuda", action="store_true", help="train on the GPUs")
    parser.add_argument("--compare", action="store_true", help="train again on gloo, and compare")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    device = torch.device("cpu")
    if options.cuda:
        device = torch.device("cuda", dist.get_node_local_rank() % torch.cuda.device_count())
    network, accuracy = train(options.epochs, device, use_pslite=True)
    report = f"worker {dist.get_rank()}: accuracy {accuracy:.3f}"
    if options.compare:
        twin, _ = train(options.epochs, device, use_pslite=False)
        pairs = zip(network.parameters(), twin.parameters(), strict=True)
        gap = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        report += f", parameters within {gap:.1e} of gloo's"
    print(report + "\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
