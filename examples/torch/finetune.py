"""Fine-tunes distilgpt2 on a text with FSDP2, which shards the model over the ranks.

pip install torch transformers .
torchrun --nproc-per-node 2 examples/torch/finetune.py [TEXT_FILE] [--backend gloo]
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict as state_dicts
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import pslite.torch  # noqa: F401 (registers the backend "pslite")

BUILT_IN_TEXT = """\
The keeper of the lighthouse wrote three lines in her book every night: the wind, the ships, and
the oil that was left. On Monday the wind came from the west, two ships passed, and nine cans were
full. On Tuesday the wind came from the north, no ship passed, and eight cans were full. On
Wednesday there was no wind at all, and the fog was so thick that she rang the bell until morning.
When the supply boat came on Friday, she gave the captain her book, and he gave her a new one.
"""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model with FSDP2.")
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a file in UTF-8 (default: a short built-in text)")
    add("--backend", default="pslite", help="or another of PyTorch's, such as gloo")
    add("--model", default="distilbert/distilgpt2", help="a GPT-2 on Hugging Face, or its folder")
    add("--steps", type=int, default=20)
    add("--batch", type=int, default=2, help="sequences in a step, on each rank")
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--cuda", action="store_true", help="train on the GPUs")
    add("--save", type=Path, metavar="FOLDER", help="where to save the tuned model")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    text = options.text.read_text(encoding="utf-8") if options.text else BUILT_IN_TEXT
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, but --length is {options.length}")
    sequences = tokens.unfold(0, options.length, 1)

    device = "cuda" if options.cuda else "cpu"
    if options.cuda:
        torch.cuda.set_device(dist.get_node_local_rank() % torch.cuda.device_count())
    dist.init_process_group(options.backend)
    rank = dist.get_rank()
    torch.manual_seed(rank)

    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    # A mesh that FSDP2 made itself would replace gloo with NCCL on a host with a GPU.
    mesh = DeviceMesh.from_group(dist.new_group(), device)
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)

    for step in range(1, options.steps + 1):
        batch = sequences[torch.randint(len(sequences), [options.batch])].to(device)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total.item() / dist.get_world_size():.6f}", flush=True)

    if options.save:
        whole = state_dicts.StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = state_dicts.get_model_state_dict(model, options=whole)
        if rank == 0:
            model.save_pretrained(options.save, state_dict=weights)
            tokenizer.save_pretrained(options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
