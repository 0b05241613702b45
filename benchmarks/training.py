"""Times forward plus backward through each layer, with all three gradients, beside aten."""

import copy

import layers
import torch
from timing import confirmed_times

import torch_im2col


def main():
    parser = layers.make_parser(__doc__)
    parser.set_defaults(batch=[4, 32])
    parser.add_argument("--max-multiplications", type=float, default=2e10, help="in a forward pass")
    args = parser.parse_args()
    results = []
    for run, conv, x in layers.selected_runs(args):
        positions = x[:, 0].numel() / (1 if conv.transposed else torch.tensor(conv.stride).prod())
        if positions * conv.weight.numel() > args.max_multiplications:
            continue
        grad = torch.randn_like(conv(x))
        conv.requires_grad_(), x.requires_grad_()
        modules = {"aten": conv, "ours": torch_im2col.convert(copy.deepcopy(conv))}
        steps = {
            name: lambda m=m, x=x, grad=grad: torch.autograd.grad(m(x), [x, *m.parameters()], grad)
            for name, m in modules.items()
        }
        for ours, theirs in zip(steps["ours"](), steps["aten"](), strict=True):
            # aten's own long sums drift by nearly this much.
            if not (ours - theirs).abs().max() < 1e-3 * theirs.abs().max():
                raise AssertionError(f"a gradient differs from aten's on {run['layer']}")
        times = confirmed_times(steps, args.seconds, "ours", rounds=2)
        speed_up = times["aten"] / times["ours"]
        results.append(run | {"seconds": times, "speed_ups": [speed_up]})
        layers.print_run(run, f"{speed_up:5.2f}x {times['ours'] * 1e3:9.3f} ms")
    layers.report(args, results, ["ours / aten"])


if __name__ == "__main__":
    main()
