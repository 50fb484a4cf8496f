"""Train a small Llama in FP8 with FSDP2. Run it again after a crash, and it resumes bit-equal.

torchrun --standalone --nproc-per-node 2 examples/train_llama_fsdp.py --checkpoints run
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import fp8_compile


def build(args: argparse.Namespace, device: torch.device) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=args.width,
        intermediate_size=3 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=2,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    options = {"recipe": args.recipe, "flavor": args.flavor}
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for block in model.model.layers:
        block.compile(backend="fp8", options=options)
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    fp8_compile.enable_fp8_all_gather(model, options)
    return model


def checkpoint(model: LlamaForCausalLM, optimizer: torch.optim.Optimizer) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    # Each rank has seen other activations, so each has its own scaling state.
    scaling = {f"rank {dist.get_rank()}": fp8_compile.state_dict(model)}
    return {"model": weights, "optimizer": moments, "scaling": scaling}


def resume(model: LlamaForCausalLM, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """The metadata file is written last, so a checkpoint that has one is whole."""
    step = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if step:
        state = checkpoint(model, optimizer)
        dcp.load(state, checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        fp8_compile.load_state_dict(model, *state["scaling"].values())
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder")
    parser.add_argument("--recipe", default="delayed")
    parser.add_argument("--flavor", default="ocp")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    text = torch.tensor(list("".join(topics[name] for name in sorted(topics)).encode()))
    model = build(args, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    for step in range(resume(model, optimizer, args.checkpoints) + 1, args.steps + 1):
        generator = torch.Generator().manual_seed(step * world + rank)
        starts = torch.randint(len(text) - 64, (4, 1), generator=generator)
        tokens = text[starts + torch.arange(64)].to(device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} loss {loss.item()!r}", flush=True)
        if step % args.save_every == 0:
            dcp.save(checkpoint(model, optimizer), checkpoint_id=args.checkpoints / str(step))
    if rank == 0:
        print(fp8_compile.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
