"""Trains a small denoiser on several processes, which may be on several machines.

torchrun --standalone --nproc-per-node=2 examples/train_distributed.py
"""

import argparse
import gc
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_im2col

BATCH, LENGTH = 16, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-gradients", type=Path, help="write the last step's to this file")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    denoiser = nn.Sequential(
        nn.Conv1d(1, 64, 8, stride=4, padding=2),
        nn.GELU(),
        nn.Conv1d(64, 64, 7, padding=3),
        nn.GELU(),
        nn.ConvTranspose1d(64, 1, 8, stride=4, padding=2),
    )
    model = DistributedDataParallel(torch_im2col.convert(denoiser))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    for step in range(args.steps):
        # Every process draws the same batch of tones, and takes its own share.
        clean = torch.sin(torch.rand(BATCH, 1, 1) * 0.2 * torch.arange(LENGTH))
        noisy = clean + 0.3 * torch.randn_like(clean)
        loss = nn.functional.mse_loss(model(noisy[rank::processes]), clean[rank::processes])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    if rank == 0 and args.save_gradients:
        torch.save({name: p.grad for name, p in denoiser.named_parameters()}, args.save_gradients)
    # The wrapper must not be the group's last owner. It would stop gloo's threads while it holds
    # the GIL, which one of them may still need, and torch 2.13 then hangs.
    del model, loss
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
