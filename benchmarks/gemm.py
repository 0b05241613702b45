"""The GEMM alone, on one thread: square sizes and block sizes, against a naive loop, `torch.mm` and
the core's FMA peak. A pointwise convolution is exactly one GEMM, so it stands in for ours."""

import argparse
import functools
import json
from pathlib import Path

import naive
import torch
from timing import best_times, describe_machine, fma_peak

import torch_im2col
from torch_im2col._extension import _C

SQUARES = [64, 65, 96, 127, 128, 191, 255, 256, 257, 384, 511, 512]
BLOCK_ROWS, SUM_BLOCKS = [12, 24, 48, 96, 192, 512], [16, 32, 64, 128, 256, 512]
# Filters, depth and positions of large layers.
LARGE = [(256, 256, 5504), (512, 1536, 2000), (768, 768, 688), (1536, 1536, 500)]


def measure(rows, depth, columns, with_naive=False):
    """GFLOP/s of each way to multiply a (rows x depth) weight by a (depth x columns) input."""
    a, b = torch.randn(rows, depth), torch.randn(depth, columns)
    layer = torch_im2col.Conv1d(depth, rows, 1)
    layer.bias.zero_()
    layer.weight.copy_(a[..., None])
    torch_im2col.freeze(layer)
    weight = a[..., None]
    contestants = {
        "live": lambda: torch_im2col.conv1d(b, weight),
        "frozen": lambda: layer(b),
        "torch.mm": lambda: a @ b,
    }
    if with_naive:
        convolve, _ = naive.conv1d(layer, b[None])
        contestants["naive"] = lambda: convolve()[0]
    for run in contestants.values():
        torch.testing.assert_close(run(), a @ b, rtol=0, atol=1e-3)
    return {name: 2e-9 * rows * depth * columns / t for name, t in best_times(contestants).items()}


def sweep_blocks(size):
    """GFLOP/s on a square for each pair of block sizes, packing included."""
    a, b = torch.randn(2, size, size).numpy()
    contestants = {
        (rows, depth): functools.partial(_C.blocked_gemm, a, b, rows, depth)
        for rows in BLOCK_ROWS
        for depth in SUM_BLOCKS
    }
    for run in contestants.values():
        torch.testing.assert_close(run(), a @ b.T, rtol=0, atol=1e-3)
    rates = {key: 2e-9 * size**3 / t for key, t in best_times(contestants, 0.03).items()}
    print(f"\nblocks at {size}: MC down, KC across, GFLOP/s")
    print(" " * 5, *(f"{depth:5}" for depth in SUM_BLOCKS))
    for rows in BLOCK_ROWS:
        print(f"{rows:5}", *(f"{rates[rows, depth]:5.0f}" for depth in SUM_BLOCKS))
    return [{"sweep": "blocks", "size": size, "blocks": k, "gflops": r} for k, r in rates.items()]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    torch.set_num_threads(1)
    peak = fma_peak()
    print(f"FMA peak: {peak:.0f} GFLOP/s")
    sweeps = {
        "squares": [(n, n, n, True) for n in SQUARES],
        "large layers": LARGE,
    }
    results = [*sweep_blocks(255), *sweep_blocks(512)]
    for title, shapes in sweeps.items():
        print(f"\n{title}: filters x depth x positions, GFLOP/s")
        for shape in shapes:
            rates = measure(*shape)
            results.append({"sweep": title, "shape": shape[:3], "gflops": rates})
            figures = "".join(f"  {name} {rate:5.1f}" for name, rate in rates.items())
            print(
                "{:5} x{:5} x{:5}".format(*shape), figures, f" {rates['frozen'] / peak:.0%} of peak"
            )
    if args.json:
        args.json.write_text(json.dumps(describe_machine() | {"peak": peak, "results": results}))


if __name__ == "__main__":
    main()
