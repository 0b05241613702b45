"""Times each way into the kernels, and untidy inputs, beside aten on the same input.

The int8 functions, which pack on each call, stand beside `torch.ops.quantized`, which does not.
"""

import copy
import functools

import int8_layers
import layers
import torch
from timing import best_times

import torch_im2col

UNTIDY = {
    "sliced": lambda x: torch.cat([x, x[..., :3]], -1)[..., : x.shape[-1]],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.mT.contiguous().mT,
}
COLUMNS = ["function", "enable", "backend", *UNTIDY, "int8 first", "int8 last"]


def speed_up(ours, theirs, seconds):
    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-4)
    times = best_times({"ours": ours, "theirs": theirs}, seconds)
    return times["theirs"] / times["ours"]


def float_contests(conv, x):
    """Pairs of our call and aten's."""
    aten, converted = functools.partial(conv, x), torch_im2col.convert(copy.deepcopy(conv))
    function = getattr(torch_im2col, f"conv{x.dim() - 2}d")
    sizes = conv.stride, conv.padding, conv.dilation, conv.groups
    yield functools.partial(function, x, conv.weight, conv.bias, *sizes), aten

    def enabled():
        with torch_im2col.enabled():
            return conv(x)

    yield enabled, aten
    torch.compiler.reset()
    yield functools.partial(torch.compile(conv, backend="im2col"), x), aten
    for untidy in (make(x) for make in UNTIDY.values()):
        yield functools.partial(converted, untidy), functools.partial(conv, untidy)


@torch.no_grad()
def main():
    args = layers.make_parser(__doc__).parse_args()
    results = []
    for run, conv, x in layers.selected_runs(args, transposed=False):
        ratios = [speed_up(*pair, args.seconds) for pair in float_contests(conv, x)]
        times = int8_layers.measure(conv, x, args.seconds, functions=True)
        ratios += [int8_layers.torch_time(times, side) / times[side] for side in ("first", "last")]
        results.append(run | {"speed_ups": ratios})
        layers.print_run(run, " ".join(f"{ratio:5.2f}x" for ratio in ratios))
    layers.report(args, results, COLUMNS)


if __name__ == "__main__":
    main()
