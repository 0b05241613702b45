"""Prints random dense, strided and pointwise layers, for `layers.py --layers`."""

import argparse
import json
import random

CHANNELS = [32, 40, 48, 64, 72, 96, 100, 128, 160, 200, 256, 320, 384, 500, 512, 640, 1024]
MULTIPLICATIONS = 5e6, 3e9


def draw(family):
    rank = {"dense1d": 1, "dense2d": 2}.get(family) or random.choice([1, 2])
    stride, dilation = 1, 1
    if family == "pointwise":
        kernel = [1] * rank
    elif family == "strided":
        stride = random.choice([2, 2, 3, 4, 5] if rank == 1 else [2])
        kernel = [random.choice([stride + 1, 2 * stride, 2 * stride + 1])] * rank
    else:
        dilation = random.choice([1, 1, 1, 2, 4, 16] if rank == 1 else [1, 1, 1, 2])
        lines = [[k] for k in (2, 3, 3, 4, 5, 7, 9, 13, 31)]
        kernel = random.choice(
            lines if rank == 1 else [[3, 3]] * 4 + [[5, 5], [7, 7], [1, 7], [3, 1]]
        )
    outputs = [int(2 ** random.uniform(*((6, 16) if rank == 1 else (3, 7)))) for _ in kernel]
    channels, filters = random.choices(CHANNELS, k=2)
    work = channels * filters
    for taps, length in zip(kernel, outputs, strict=True):
        work *= taps * length
    if not MULTIPLICATIONS[0] < work < MULTIPLICATIONS[1]:
        return draw(family)
    return {
        "model": "random",
        "family": family,
        "transposed": False,
        "input": [1, channels, *(length * stride for length in outputs)],
        "weight": [filters, channels, *kernel],
        "stride": [stride] * rank,
        "padding": [(taps - 1) // 2 * dilation for taps in kernel],
        "dilation": [dilation] * rank,
        "groups": 1,
        "bias": True,
        "channels_last": random.random() < 0.2,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20, help="layers of each family")
    args = parser.parse_args()
    random.seed(args.seed)
    for family in ("dense1d", "dense2d", "strided", "pointwise"):
        for _ in range(args.count):
            print(json.dumps(draw(family)))
