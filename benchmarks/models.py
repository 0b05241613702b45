"""Times whole models beside eager, Inductor with freezing, and ONNX Runtime."""

import argparse
import copy
import io
import json
import timeit
import warnings
from pathlib import Path

import architectures
import peers
import torch
from timing import best_times, describe_machine

import torch_im2col

PEERS = "eager", "inductor", "onnxruntime"


def onnxruntime(model, x):
    stream = io.BytesIO()
    torch.onnx.export(model, (x,), stream, input_names=["x"], dynamo=False)
    session = peers.onnxruntime_session(stream.getvalue())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def contestants(model, x, names):
    builders = {
        "eager": lambda m: m,
        "inductor": lambda m: torch.compile(m, options={"freezing": True}),
        "onnxruntime": lambda m: onnxruntime(m, x),
        "convert": torch_im2col.convert,
        "freeze": torch_im2col.freeze,
        "compiled": lambda m: torch.compile(torch_im2col.freeze(m), backend="im2col"),
    }
    expected = model(x)
    for name in names:
        run = builders[name](copy.deepcopy(model))
        error = (run(x) - expected).abs().max() / expected.abs().max()
        if not error < 1e-3:  # deep random networks amplify everyone's rounding
            raise AssertionError(f"{name} is off by {error:.1e}")
        yield name, lambda run=run: run(x)


def new_length_ratio(model, x):
    """A length's first call over its second: the median of several lengths."""
    ratios = []
    for frames in range(x.shape[1] - 60, x.shape[1] - 30, 2):
        part = x[:, :frames].contiguous()
        first, second = timeit.repeat(lambda part=part: model(part), number=1, repeat=2)
        ratios.append(first / second)
    return sorted(ratios)[len(ratios) // 2]


@torch.no_grad()
def main():
    everyone = [*PEERS, "convert", "freeze", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=architectures.BUILDERS, default=architectures.BUILDERS
    )
    parser.add_argument("--contestants", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contestant")
    parser.add_argument("--json", type=Path, help="also write every time to this file")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = []
    for name in args.models:
        model, x = architectures.build(name)
        for threads in args.threads:
            torch.set_num_threads(threads)
            torch.compiler.reset()
            times = best_times(dict(contestants(model, x, args.contestants)), args.seconds)
            result = {"model": name, "threads": threads, "seconds": times}
            figures = [f"{key} {seconds * 1e3:.2f}" for key, seconds in times.items()]
            if times.keys() == set(everyone):
                result["speed_ups"] = [
                    times["eager"] / times["convert"],
                    min(times[peer] for peer in PEERS) / times["compiled"],
                ]
                figures.append(
                    "convert / eager {:.2f}x, compiled / fastest {:.2f}x".format(
                        *result["speed_ups"]
                    )
                )
            if name == "hifigan":
                result["new_length"] = new_length_ratio(
                    torch_im2col.freeze(copy.deepcopy(model)), x
                )
                figures.append(f"new length / repeated {result['new_length']:.2f}")
            results.append(result)
            print(f"{name}, {threads} threads, ms:", ", ".join(figures), flush=True)
    if args.json:
        args.json.write_text(json.dumps(describe_machine() | {"results": results}, indent=1))


if __name__ == "__main__":
    main()
