"""Prints random layers of every family, for the other benchmarks' `--layers`."""

import argparse
import json
import math
import random

FAMILIES = "dense1d", "dense2d", "strided", "pointwise", "transposed", "depthwise", "thin", "short"
WIDE = [32, 40, 48, 64, 72, 96, 100, 128, 160, 200, 256, 320, 384, 500, 512, 640, 1024]
NARROW = [1, 2, 3, 4, 8, 12, 16, 24]
KERNELS = {
    1: [[k] for k in (2, 3, 3, 4, 5, 7, 9, 13, 31)],
    2: [[3, 3]] * 4 + [[5, 5], [7, 7], [1, 7], [3, 1]],
}
MULTIPLICATIONS = 1e5, 1.5e9
MAX_ELEMENTS = 6e6


def draw_window(family, rank):
    """Kernel, stride and dilation."""
    if family == "pointwise" or (family in ("thin", "short") and random.random() < 0.2):
        return [1] * rank, 1, 1
    may_stride = family in ("depthwise", "thin", "short") and random.random() < 0.3
    if family in ("strided", "transposed") or may_stride:
        stride = random.choice([2, 2, 3, 4, 5, 8] if rank == 1 else [2])
        return [random.choice([stride, stride + 1, 2 * stride, 2 * stride + 1])] * rank, stride, 1
    dilation = random.choice([1, 1, 1, 2, 4, 16] if rank == 1 else [1, 1, 1, 2])
    return random.choice(KERNELS[rank]), 1, dilation


def draw_widths(family):
    """Groups, and the channels and filters of each."""
    if family == "depthwise":
        return random.choice(WIDE), 1, random.choice([1, 1, 1, 1, 2])
    if family != "thin":
        return random.choice([1] * 7 + [2]), *random.choices(WIDE, k=2)
    if random.random() < 0.25:
        return random.choice([4, 8, 32]), *[random.choice(NARROW[1:])] * 2
    return 1, *random.sample([random.choice(NARROW), random.choice(NARROW + WIDE[:9])], 2)


def draw(family):
    rank = {"dense1d": 1, "dense2d": 2}.get(family) or random.choice([1, 2])
    (kernel, stride, dilation), (groups, channels, filters) = (
        draw_window(family, rank),
        draw_widths(family),
    )
    octaves = (0, 5 / rank) if family == "short" else (6, 16) if rank == 1 else (3, 7)
    positions = [int(2 ** random.uniform(*octaves)) for _ in kernel]
    work = groups * channels * filters * math.prod(kernel + positions)
    elements = groups * max(channels, filters) * math.prod(positions) * stride**rank
    too_short = kernel[-1] % 2 == 0 and positions[-1] <= dilation
    if too_short or not MULTIPLICATIONS[0] < work < MULTIPLICATIONS[1] or elements > MAX_ELEMENTS:
        return draw(family)
    transposed = family == "transposed" or (
        family == "thin" and stride > 1 and random.random() < 0.5
    )
    return {
        "model": "random",
        "family": family,
        "transposed": transposed,
        "input": [1, groups * channels, *(n * (1 if transposed else stride) for n in positions)],
        "weight": [groups * channels, filters, *kernel]
        if transposed
        else [groups * filters, channels, *kernel],
        "stride": [stride] * rank,
        "padding": [(taps - 1) // 2 * dilation for taps in kernel],
        "output_padding": [0] * rank,
        "dilation": [dilation] * rank,
        "groups": groups,
        "bias": True,
        "channels_last": random.random() < 0.2,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40, help="layers of each family")
    args = parser.parse_args()
    random.seed(args.seed)
    for family in FAMILIES:
        for _ in range(args.count):
            print(json.dumps(draw(family)))
