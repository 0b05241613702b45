"""Random convolutions, with tensors as users hold them."""

from dataclasses import dataclass, replace

import torch
from hypothesis import assume
from hypothesis import strategies as st
from reference import PROMISED_ERROR, aten, exact, ours
from torch import nn


def poisoned_slice(t):
    """A view in the middle of NaN, which shows if a neighbour is read into the result."""
    frame = torch.full([2 * size + 1 for size in t.shape], torch.nan, dtype=t.dtype)
    return frame[(slice(1, None, 2),) * t.dim()].copy_(t)


def cropped(t):
    return nn.functional.pad(t, (3, 2), value=torch.nan)[..., 3:-2]


VIEWS = st.sampled_from(
    [
        lambda t: t,
        lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: t[..., :1].expand(t.shape),
        lambda t: t[:, :1].expand(t.shape),
        lambda t: torch._neg_view(-t),
        cropped,
        poisoned_slice,
    ]
)
WIDTHS = st.sampled_from([1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 65, 130])


FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Case:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    sizes: dict
    transposed: bool

    @property
    def tensors(self):
        return self.x, self.weight, self.bias

    def run(self, **options):
        return ours(self.weight, self.transposed)(*self.tensors, **self.sizes, **options)

    def run_on_aten(self):
        return aten(self.weight, self.transposed)(*self.tensors, **self.sizes)

    def exact(self):
        return exact(*self.tensors, transposed=self.transposed, **self.sizes)

    def map(self, function):
        x, weight, bias = (None if t is None else function(t) for t in self.tensors)
        return replace(self, x=x, weight=weight, bias=bias)

    def module(self, **changes):
        rank, groups = self.weight.dim() - 2, self.sizes["groups"]
        filters = self.weight.shape[1] * groups if self.transposed else len(self.weight)
        cls = getattr(nn, f"Conv{'Transpose' * self.transposed}{rank}d")
        return cls(
            self.x.shape[1],
            filters,
            self.weight.shape[2:],
            dtype=self.x.dtype,
            **self.sizes | changes,
        )


def assert_within_rounding(actual, expected, term_sizes):
    """Against the size of the terms, which is the yardstick that holds for any data. A half type
    may add one rounding of each result."""
    assert actual.shape == expected.shape
    info = torch.finfo(actual.dtype)
    summing = 1e-14 if actual.dtype == torch.float64 else PROMISED_ERROR
    allowed = summing * max(expected.abs().max(), term_sizes.max() / 4)
    if info.bits == 16:
        allowed = allowed + info.eps / 2 * (expected.abs() + allowed).clamp_min(
            info.smallest_normal
        )
    assert ((actual - expected).abs() <= allowed).all()


@st.composite
def convolutions(draw, dtypes=(torch.float32,), transposed=(False, True)):
    rank, transposed = draw(st.sampled_from([1, 2])), draw(st.sampled_from(transposed))
    dtype = draw(st.sampled_from(dtypes))

    def sizes(values):
        return [draw(st.sampled_from(values)) for _ in range(rank)]

    groups = draw(st.sampled_from([1, 1, 2, 3, 20, 70]))
    channels, filters = (draw(WIDTHS if groups < 4 else st.sampled_from([1, 1, 2])) for _ in "co")
    kernel = sizes([1, 2, 3, 4, 5, 7] + [11, 40] * (rank == 1))
    stride, dilation, padding = sizes([1, 1, 2, 3, 4, 5]), sizes([1, 1, 2, 7]), sizes([0, 0, 1, 4])
    if rank == 2 and draw(st.booleans()):
        kernel, stride, dilation = ([values[0]] * 2 for values in (kernel, stride, dilation))
    spare = sizes([0, 1, 6, 15, 32] + [100, 1100] * (rank == 1))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    windows = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    if transposed:
        limits = map(max, stride, dilation, strict=True)
        options["output_padding"] = [draw(st.integers(0, limit - 1)) for limit in limits]
        lengths = [extra // s + 1 for extra, s in zip(spare, stride, strict=True)]
        assume(all((n - 1) * s + w > 0 for n, s, w in zip(lengths, stride, windows, strict=True)))
    else:
        lengths = [max(window, 1) + extra for window, extra in zip(windows, spare, strict=True)]
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = draw(VIEWS)(torch.randn(draw(st.integers(1, 3)), groups * channels, *lengths, dtype=dtype))
    # Positive weights, so that a lone output cannot cancel to nothing.
    shape = (groups * channels, filters) if transposed else (groups * filters, channels)
    weight = draw(VIEWS)(torch.rand(*shape, *kernel, dtype=dtype))
    bias = (
        poisoned_slice(torch.randn(groups * filters, dtype=dtype)) if draw(st.booleans()) else None
    )
    return Case(x, weight, bias, options, transposed)
