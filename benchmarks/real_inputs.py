"""What the guard costs on real activations, and the error of frozen pretrained models.

Each tiled layer is timed on the input that it gets in its model and on noise of the same shape.
Needs `pip install --group models` and espeak-ng.
"""

import copy

import samples
import torch
import transformers
from timing import best_times
from torch import nn

import torch_im2col


def time_layers(name, model, x):
    frozen, calls = torch_im2col.freeze(copy.deepcopy(model)), []
    hooks = [
        module.register_forward_pre_hook(lambda conv, args: calls.append((conv, args[0].clone())))
        for module in frozen.modules()
        if isinstance(module, (nn.Conv1d, nn.Conv2d))
    ]
    frozen(x)
    for hook in hooks:
        hook.remove()
    totals = dict.fromkeys(("real", "noise", "im2col"), 0.0)
    worst = 0.0
    for conv, real in calls:
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        if (
            torch_im2col.plan(real.shape, conv.weight.shape, *geometry, frozen=True).algorithm
            == "im2col"
        ):
            continue
        noise, plain = (
            torch.randn_like(real),
            torch_im2col.freeze(copy.deepcopy(conv), algorithm="im2col"),
        )
        runs = {"real": (conv, real), "noise": (conv, noise), "im2col": (plain, real)}
        times = best_times({key: lambda run=run: run[0](run[1]) for key, run in runs.items()}, 0.05)
        totals = {key: totals[key] + times[key] for key in totals}
        worst = max(worst, times["real"] / times["noise"])
    print(
        f"{name:32} real/noise time {totals['real'] / totals['noise']:.2f} (worst {worst:.2f}),"
        f" {totals['im2col'] / totals['real']:.2f}x plain im2col"
    )


def print_errors(name, model, x):
    exact = copy.deepcopy(model).double()(x.double()).logits
    for route, variant in (("aten", model), ("frozen", torch_im2col.freeze(copy.deepcopy(model)))):
        error = (variant(x).logits - exact).abs().max() / exact.abs().max()
        print(f"{name:32} {route:7} logit error {error:.1e} of the largest")


@torch.no_grad()
def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    wav2vec2 = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    resnet = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    speech, photographs = samples.normalised(samples.speech()), samples.photographs()
    padded = nn.utils.rnn.pad_sequence([speech[0, :n] for n in (64000, 30000, 9000)], True)
    # With no biases, a vocoder's every layer sees the pauses of its input as exact zeros.
    vocoder = nn.Sequential(nn.Conv1d(1, 64, 7, bias=False))
    for taps, dilation in ((3, 1), (7, 1), (7, 9), (11, 5)):
        vocoder.extend([nn.ReLU(), nn.Conv1d(64, 64, taps, dilation=dilation, bias=False)])

    time_layers("wav2vec2, speech with pauses", wav2vec2, speech)
    time_layers("wav2vec2, zero-padded batch", wav2vec2, padded)
    time_layers("ResNet-50, photographs", resnet, photographs)
    time_layers("waveform stack, speech", vocoder, speech[:, None])
    time_layers("waveform stack, padded batch", vocoder, padded[:, None])
    print_errors("wav2vec2", wav2vec2, speech)
    print_errors("ResNet-50", resnet, photographs)


if __name__ == "__main__":
    main()
