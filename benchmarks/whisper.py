"""Whisper-tiny's layers beside a naive loop and the peers: times, threads and scratch memory."""

import argparse
import json
from pathlib import Path

import layers
import naive
import peers
import torch
from timing import describe_machine
from torch import nn

import torch_im2col

# Channels and stride.
LAYERS = {"80 to 384": (80, 1), "384 to 384, stride 2": (384, 2)}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    results = []
    for name, (channels, stride) in LAYERS.items():
        conv = nn.Conv1d(channels, 384, 3, stride, 1).requires_grad_(False)
        for batch in (1, 4):
            x = torch.randn(batch, channels, 3000)
            plan = torch_im2col.plan(x.shape, conv.weight.shape, stride, 1)
            memory = {
                "scratch_bytes": plan.workspace_bytes + plan.packed_bytes,
                "matrix_bytes": 4 * batch * plan.output_shape[-1] * channels * 3,
            }
            for threads in (1, 2):
                torch.set_num_threads(threads)
                builders = peers.installed() | ({"naive": naive.conv1d} if threads == 1 else {})
                times = layers.measure(conv, x, builders, 0.15)
                run = {"layer": name, "batch": batch, "threads": threads}
                results.append(run | memory | {"seconds": times})
                layers.print_run(run, ", ".join(f"{k} {t * 1e3:.2f} ms" for k, t in times.items()))
    if args.json:
        args.json.write_text(json.dumps(describe_machine() | {"results": results}))


if __name__ == "__main__":
    main()
