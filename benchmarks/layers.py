"""Times the layers of real models, live and frozen, beside aten and the other libraries."""

import argparse
import copy
import json
import re
from pathlib import Path
from statistics import geometric_mean

import peers
import torch
from timing import confirmed_times, describe_machine
from torch import nn
from tqdm import tqdm

import torch_im2col


def label(layer):
    shapes = ["x".join(map(str, layer[key])) for key in ("input", "weight")]
    options = [f"{key[0]}{layer[key][-1]}" for key in ("stride", "dilation") if layer[key][-1] > 1]
    return " ".join(
        [
            layer["model"],
            *shapes,
            *options,
            *["cl"] * layer["channels_last"],
            *["T"] * layer["transposed"],
        ]
    )


def load_layers(path):
    """Each distinct convolution once."""
    layers = {}
    for layer in map(json.loads, path.read_text().splitlines()):
        layers.setdefault(label(layer).split(" ", 1)[1], layer)
    return list(layers.values())


def build(layer, batch=1):
    first, second, *kernel = layer["weight"]
    options = {key: layer[key] for key in ("stride", "padding", "dilation", "groups", "bias")}
    channels = second * layer["groups"], first
    if layer["transposed"]:
        options["output_padding"], channels = layer["output_padding"], channels[::-1]
    cls = getattr(nn, f"Conv{'Transpose' * layer['transposed']}{len(kernel)}d")
    conv = cls(*channels, kernel, **options).requires_grad_(False)
    x = torch.randn(batch, *layer["input"][1:])
    return conv, x.movedim(1, -1).contiguous().movedim(-1, 1) if layer["channels_last"] else x


def measure(conv, x, builders, seconds):
    """Seconds per call for each contestant, once its result has been checked."""
    live = torch_im2col.convert(copy.deepcopy(conv))
    frozen = torch_im2col.freeze(copy.deepcopy(conv))
    contestants = {"live": peers.aten(live, x), "frozen": peers.aten(frozen, x)}
    contestants |= {name: builder(conv, x) for name, builder in builders.items()}
    expected = conv(x).double()
    for name, (run, to_tensor) in contestants.items():
        error = (to_tensor(run()) - expected).abs().max() / expected.abs().max()
        if not error < max(2e-5, 4 * torch.finfo(x.dtype).eps):
            raise AssertionError(f"{name} is off by {error:.1e} on {conv}")
    return confirmed_times({name: run for name, (run, _) in contestants.items()}, seconds, "live")


def print_summary(results, columns):
    print("\nSpeed-up: geometric mean (worst layer)")
    print("threads batch family     layers", *(f"{column:>17}" for column in columns))
    groups = {}
    for result in results:
        for family in (result["family"], "(all)"):
            key = result["threads"], result["batch"], family
            groups.setdefault(key, []).append(result["speed_ups"])
    for (threads, batch, family), rows in sorted(groups.items()):
        cells = (
            f"{geometric_mean(r):.2f}x ({min(r):.2f}x)".rjust(17) for r in zip(*rows, strict=True)
        )
        print(f"{threads:7} {batch:5} {family:10} {len(rows):6}", *cells)


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--layers", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    parser.add_argument("--family", nargs="+", help="for example: dense1d dense2d")
    parser.add_argument("--match", default="", help="a regular expression for the layer's label")
    parser.add_argument("--every", type=int, default=1, help="take one layer in so many")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seconds", type=float, default=0.1, help="for each contestant")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    return parser


def selected_runs(args, transposed=True):
    """Yields each (description, layer, input), with the thread count set."""
    layers = [
        layer
        for layer in load_layers(args.layers)
        if layer["family"] in (args.family or [layer["family"]])
        and (transposed or not layer["transposed"])
        and re.search(args.match, label(layer))
    ][:: args.every]
    if not layers:
        raise SystemExit("no layer passes the filters")
    runs = [(t, b, layer) for t in args.threads for b in args.batch for layer in layers]
    torch.manual_seed(0)
    for threads, batch, layer in tqdm(runs, disable=None):
        torch.set_num_threads(threads)
        run = {"layer": label(layer), "family": layer["family"], "threads": threads, "batch": batch}
        yield run, *build(layer, batch)


def print_run(run, figures):
    tqdm.write(f"{run['threads']}t b{run['batch']} {run['layer']:52} {figures}")


def report(args, results, columns):
    print_summary(results, columns)
    if args.json:
        args.json.write_text(
            json.dumps(describe_machine() | {"columns": columns, "results": results})
        )


def main():
    available = peers.installed()
    parser = make_parser(__doc__)
    parser.add_argument("--peers", nargs="+", choices=list(available), default=list(available))
    dtypes = ["float32", "float64", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=dtypes, default="float32", help="the others: only aten")
    parser.add_argument("--relu", action="store_true", help="half of each input is zeros")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    builders = {name: available[name] for name in ("aten", *args.peers * (dtype == torch.float32))}
    results = []
    for run, conv, x in selected_runs(args):
        if args.relu:
            x.relu_()
        with torch.no_grad():
            times = measure(conv.to(dtype), x.to(dtype), builders, args.seconds)
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        options = {"transposed": conv.transposed, "dtype": dtype, "frozen": True}
        algorithm = torch_im2col.plan(x.shape, conv.weight.shape, *geometry, **options).algorithm
        fastest = min(times[name] for name in builders)
        live, frozen = times["aten"] / times["live"], fastest / times["frozen"]
        results.append(
            run | {"algorithm": algorithm, "seconds": times, "speed_ups": [live, frozen]}
        )
        milliseconds = times["frozen"] * 1e3
        print_run(
            run, f"live {live:5.2f}x  frozen {frozen:5.2f}x {milliseconds:8.3f} ms  {algorithm}"
        )
    report(args, results, ["live / aten", "frozen / fastest"])


if __name__ == "__main__":
    main()
