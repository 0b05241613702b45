"""Times the int8 modules, in both layouts, beside `torch.ops.quantized` and ONNX Runtime.

Inputs are uint8 and weights int8 with a scale for each channel, which all three support. torch gets
the same memory format as we do. ONNX Runtime takes only channels first.
"""

import warnings

import layers
import peers
import torch
from timing import best_times, fma_peak

import torch_im2col

INPUT_ZERO_POINT, OUTPUT_ZERO_POINT, INPUT_SCALE = 120, 128, 0.02


def seven_bit_weight(shape, kind):
    """With more bits, the peers saturate on CPUs without VNNI and fail the check."""
    if kind != "normal":
        return torch.randint(-64, 64, shape, dtype=torch.int8)
    values = torch.randn(shape).flatten(1)
    return (63 * values / values.abs().amax(1, keepdim=True)).round().char().view(shape)


def contestants(conv, x, functions, weights):
    """Each name's function, and the way from its result to channels-first levels."""
    rank, filters = x.dim() - 2, conv.out_channels
    x = torch.randint(0, 256, x.shape, dtype=torch.uint8)
    weight = seven_bit_weight(conv.weight.shape, weights)
    bias = torch.randint(-999, 999, (filters,), dtype=torch.int32)
    weight_scale = torch.rand(filters) * 0.01 + 0.005
    bias_scale, output_scale = INPUT_SCALE * weight_scale, 0.02 * weight[0].numel() ** 0.5
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    # Doubled, our weights fill eight bits and still give the same result.
    factor = 1 if weights == "7-bit" else 2
    ours = factor * weight
    rest = factor * bias, *geometry, INPUT_ZERO_POINT, 0, bias_scale / factor
    rest += output_scale, OUTPUT_ZERO_POINT

    cls = [torch_im2col.QuantizedConv1d, torch_im2col.QuantizedConv2d][rank - 1]
    first = cls(ours, *rest)
    last = cls(ours.movedim(1, -1), *rest, layout=["NLC", "NHWC"][rank - 1])
    x_last = x.movedim(1, -1).contiguous()
    if functions:

        def bind(layout, weight):
            function = getattr(torch_im2col, f"quantized_conv{rank}d_{layout}")
            return lambda x: function(x, weight, *rest)

        first = bind(["ncl", "nchw"][rank - 1], ours)
        last = bind(["nlc", "nhwc"][rank - 1], ours.movedim(1, -1).contiguous())

    zeros = torch.zeros(filters, dtype=torch.int64)
    torch_weight = torch._make_per_channel_quantized_tensor(weight, weight_scale.double(), zeros, 0)
    prepack = getattr(torch.ops.quantized, f"conv{rank}d_prepack")
    packed = prepack(torch_weight, bias * bias_scale, *geometry)
    op = getattr(torch.ops.quantized, f"conv{rank}d")

    def in_torch(levels):
        q = torch._make_per_tensor_quantized_tensor(levels, INPUT_SCALE, INPUT_ZERO_POINT)
        return lambda: op(q, packed, output_scale, OUTPUT_ZERO_POINT), torch.Tensor.int_repr

    def pair(scale, zero_point):
        return torch.tensor(scale), torch.tensor(zero_point).byte()

    constants = *pair(INPUT_SCALE, INPUT_ZERO_POINT), weight, weight_scale, zeros.char()
    constants += *pair(output_scale, OUTPUT_ZERO_POINT), bias
    session = peers.onnxruntime_session(peers.onnx_model("QLinearConv", conv, x, constants))
    feed = {"x": x.numpy()}
    return {
        "first": (lambda: first(x), lambda y: y),
        "last": (lambda: last(x_last), lambda y: y.movedim(-1, 1)),
        "torch first": in_torch(x),
        "torch last": in_torch(x_last.movedim(-1, 1)),
        "onnxruntime": (lambda: session.run(None, feed)[0], torch.from_numpy),
    }


def measure(conv, x, seconds, functions=False, weights="uniform"):
    warnings.filterwarnings("ignore", ".*quantize.*deprecated")
    entrants = contestants(conv, x, functions, weights)
    outputs = {name: to_levels(call()).int() for name, (call, to_levels) in entrants.items()}
    for name, output in outputs.items():
        if (output - outputs["onnxruntime"]).abs().max() > 1:
            print(f"{name} differs from ONNX Runtime on {conv}, so it is not timed")
            del entrants[name]
    return best_times({name: call for name, (call, _) in entrants.items()}, seconds)


def torch_time(times, layout):
    return times.get(f"torch {layout}", times["onnxruntime"])


def main():
    parser = layers.make_parser(__doc__)
    parser.add_argument(
        "--weights",
        choices=["uniform", "normal", "7-bit"],
        default="uniform",
        help="the first two fill 8 bits for us; the peers always get 7",
    )
    args = parser.parse_args()
    peak, results = fma_peak(int8=True), []
    for run, conv, x in layers.selected_runs(args, transposed=False):
        times, ratios = measure(conv, x, args.seconds, weights=args.weights), []
        for layout in ("first", "last"):
            theirs = torch_time(times, layout)
            ratios += [theirs / times[layout], min(theirs, times["onnxruntime"]) / times[layout]]
        operations = 2e-9 * conv(x).numel() * conv.weight[0].numel()
        share = operations / times["last"] / peak / run["threads"]
        results.append(run | {"seconds": times, "speed_ups": ratios, "share_of_peak": share})
        figures = " ".join(f"{ratio:5.2f}x" for ratio in ratios)
        layers.print_run(run, f"{figures} {times['last'] * 1e3:8.3f} ms {share:4.0%} of peak")
    layers.report(
        args, results, ["first / torch", "first / fastest", "last / torch", "last / fastest"]
    )


if __name__ == "__main__":
    main()
