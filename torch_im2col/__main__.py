"""`python -m torch_im2col`: converts two built-in models, checks them and times them."""

import copy
import sys
import timeit
from functools import partial

import torch
from torch import Tensor, nn

from . import convert, cpu_capability, freeze

MAX_ERROR = 2e-5  # against aten's float32, whose own rounding counts too


def whisper_stem() -> tuple[nn.Module, Tensor]:
    """Whisper-tiny's two convolutions, on 30 seconds of audio."""
    model = nn.Sequential(
        nn.Conv1d(80, 384, 3, padding=1),
        nn.GELU(),
        nn.Conv1d(384, 384, 3, stride=2, padding=1),
        nn.GELU(),
    )
    return model, torch.randn(1, 80, 3000)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input.add(super().forward(input))


def vocoder() -> tuple[nn.Module, Tensor]:
    """A small HiFi-GAN-like stack of dilated convolutions, on 200 mel frames."""
    layers: list[nn.Module] = [nn.Conv1d(80, 256, 7, padding="same")]
    for channels in (128, 64):
        layers += [nn.Upsample(scale_factor=6), nn.Conv1d(2 * channels, channels, 7, padding=3)]
        for taps, dilation in ((3, 1), (7, 3), (11, 5)):
            conv = nn.Conv1d(channels, channels, taps, padding="same", dilation=dilation)
            layers.append(Residual(nn.LeakyReLU(0.1), conv))
    layers += [nn.Conv1d(64, 1, 7, padding="same"), nn.Tanh()]
    return nn.Sequential(*layers), torch.randn(1, 80, 200)


def report(name: str, model: nn.Module, x: Tensor) -> bool:
    variants = {
        "aten": model,
        "convert": convert(copy.deepcopy(model)),
        "freeze": freeze(copy.deepcopy(model)),
    }
    timers = {key: timeit.Timer(partial(variant, x)) for key, variant in variants.items()}
    rounds = [{key: min(t.repeat(3, 1)) for key, t in timers.items()} for _ in range(5)]
    best = {key: min(times[key] for times in rounds) for key in variants}
    expected, agrees = model(x), True
    for key, variant in variants.items():
        error = float((variant(x) - expected).abs().max() / expected.abs().max())
        agrees &= error < MAX_ERROR
        speed_up = best["aten"] / best[key]
        print(f"{name:14}{key:9}{best[key] * 1e3:8.2f}{speed_up:9.2f}x{error:12.1e}")
    return agrees


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {cpu_capability()}, {torch.get_num_threads()} threads\n")
    print(f"{'model':14}{'route':9}{'ms':>8}{'speed-up':>10}{'difference':>12}")
    agreed = [report("Whisper stem", *whisper_stem()), report("vocoder", *vocoder())]
    if not all(agreed):
        sys.exit(f"\nA result differs from aten's by over {MAX_ERROR} of the largest output.")
    print("\nAll results match aten.")


if __name__ == "__main__":
    main()
