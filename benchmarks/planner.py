"""Times the algorithm that the planner chooses beside every one that it could have chosen."""

import copy
import itertools

import layers
import torch
from timing import best_times

import torch_im2col
from torch_im2col._arguments import make_settings
from torch_im2col._extension import _C
from torch_im2col._planning import plan_settings

AUTO, FINALISTS = 0, 3
PREPARE = {"live": torch_im2col.convert, "frozen": torch_im2col.freeze}


def options(algorithm):
    return False, 0, 0.0, 0.0, algorithm, False


def candidates(conv, x):
    """Each algorithm that applies to the layer, and its name."""
    sizes = conv.stride, conv.padding, conv.dilation, conv.groups
    extra = conv.output_padding if conv.transposed else None
    for tiles in itertools.product(range(_C.TILE_COUNT), repeat=2):
        algorithm = _C.force_tiles(*tiles)
        settings = make_settings(x.dim() - 2, (), *sizes, 0, options(algorithm), extra)
        try:
            plan = plan_settings(x.shape, conv.weight.shape, None, settings)
        except RuntimeError:
            continue
        if plan.multiplications_saved >= 0:
            yield algorithm, plan.algorithm


def compare(conv, x, prepare, algorithms, seconds):
    """The best time over the planner's, and the best algorithm."""

    def contestant(algorithm):
        layer = prepare(copy.deepcopy(conv))
        layer._im2col_options = options(algorithm)
        return lambda: layer(x)

    heats = {a: best_times({a: contestant(a)}, 0, 1)[a] for a in algorithms}
    finalists = sorted(heats, key=heats.get)[:FINALISTS]
    times = best_times({a: contestant(a) for a in (AUTO, *finalists)}, seconds)
    best = min(times, key=times.get)
    return times[best] / times[AUTO], best


@torch.no_grad()
def main():
    args = layers.make_parser(__doc__).parse_args()
    results = []
    for run, conv, x in layers.selected_runs(args):
        names = dict(candidates(conv, x))
        if len(names) < 2:
            continue
        outcomes = [compare(conv, x, f, names, args.seconds) for f in PREPARE.values()]
        best = [names.get(algorithm, "auto") for _, algorithm in outcomes]
        results.append(run | {"speed_ups": [ratio for ratio, _ in outcomes], "best": best})
        layers.print_run(
            run, "  ".join(f"{r:.2f}x {n}" for (r, _), n in zip(outcomes, best, strict=True))
        )
    layers.report(args, results, [f"{mode} / best" for mode in PREPARE])


if __name__ == "__main__":
    main()
