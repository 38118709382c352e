"""A trainer publishes its model to readers that start late and are killed.

    pslite run -s 2 -w 1 -- python examples/publishing.py

In a real job the readers are inference processes on other hosts. Here the trainer starts them one
after another. It kills each when that one has used a few versions, except the last.
"""

import subprocess
import sys
import time
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

import pslite

Model: TypeAlias = dict[str, NDArray[np.float32]]

INPUTS, OUTPUTS = 64, 32
READERS, VERSIONS_PER_READER = 3, 3
TARGET = np.random.default_rng(0).standard_normal((INPUTS, OUTPUTS), np.float32)


def new_model() -> Model:
    return {"weight": np.zeros_like(TARGET), "bias": np.zeros(OUTPUTS, np.float32)}


def sample_errors(model: Model) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns a batch of inputs, and how far the model's outputs are from the right ones."""
    inputs = np.random.default_rng().standard_normal((128, INPUTS), np.float32)
    return inputs, inputs @ model["weight"] + model["bias"] - (inputs @ TARGET + 1)


def train_step(model: Model) -> None:
    inputs, errors = sample_errors(model)
    model["weight"] -= 0.02 * inputs.T @ errors / len(inputs)
    model["bias"] -= 0.02 * errors.mean(axis=0)


def train(node: pslite.Node) -> subprocess.Popen[bytes]:
    """Returns the reader that is still running."""
    model, reports = new_model(), node.worker()
    for number in range(READERS):
        reader = subprocess.Popen([sys.executable, __file__, str(number)])
        while reports.pull(number, np.empty(1, np.float32)).wait()[0] < VERSIONS_PER_READER:
            if reader.poll() is not None:
                sys.exit(f"reader {number} has failed")
            train_step(model)
            version = node.publish("policy", model).wait()
            time.sleep(0.02)  # a real step takes longer
        if number < READERS - 1:
            reader.kill()
            reader.wait()
            print(f"killed reader {number} at version {version}", flush=True)
    return reader


def read(number: int) -> None:
    model, version = new_model(), 0
    with pslite.connect() as guest:
        reports = guest.worker()
        try:
            while True:
                version = guest.fetch("policy", out=model, newer_than=version).wait()
                loss = np.square(sample_errors(model)[1]).mean()
                print(f"reader {number}: version {version} has the loss {loss:.3g}", flush=True)
                reports.push(number, np.ones(1, np.float32)).wait()
        except pslite.Error as error:
            # A request that is in flight when the job finishes may see only its link break.
            if error.status not in ("FINISHED", "LINK_BROKEN"):
                raise
            print(f"reader {number}: the job has finished", flush=True)


def main() -> None:
    if len(sys.argv) > 1:
        read(int(sys.argv[1]))
        return
    with pslite.start() as node:
        if node.is_server:
            node.aggregate()
        reader = train(node) if node.is_worker else None
    if reader:
        sys.exit(reader.wait())


if __name__ == "__main__":
    main()
