"""Rounds a weight to int8 so that its errors cancel on typical inputs.

Inputs are correlated, so each weight's rounding error can be made up for by the weights that are
rounded after it, as GPTQ does. The result is a nudge for each weight: how many levels further from
zero it goes than the nearest one.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ._arguments import Settings

# Errors are passed on within blocks of terms. Their length is capped, also against the number of
# filters, so that the correlations take a few times the weight's memory.
_MAX_BLOCK_TERMS, _BLOCK_TERMS_PER_FILTER = 512, 4
_MAX_WINDOWS, _MAX_SAMPLED_INPUTS = 2048, 1 << 23  # from each call
# No input is trusted to stay quieter than this share of the mean energy.
_MIN_ENERGY = 0.01
_CHUNK_TERMS = 32  # these take the errors of all earlier ones in one matrix product


def sample_windows(input: Tensor, weight: Tensor, s: Settings) -> Tensor:
    """Some rows of the im2col matrix, as [group, window, term]."""
    rank = len(s.stride)
    x = input.movedim(s.channel_dim, -1 - rank)
    x = x if x.dim() == rank + 2 else x[None]
    x = nn.functional.pad(x, [*s.padding[2:], *s.padding[:2]]).movedim(1, -1)
    for dim, taps in enumerate(weight.shape[2:]):
        step = s.dilation[dim]
        x = x.unfold(1 + dim, (taps - 1) * step + 1, s.stride[dim])[..., ::step]
    positions = x.shape[: 1 + rank]
    count = min(
        positions.numel(), _MAX_WINDOWS, 1 + _MAX_SAMPLED_INPUTS // x.shape[1 + rank :].numel()
    )
    # Evenly spaced ones could all lie in one column of an image.
    generator = torch.Generator().manual_seed(0)
    picked = torch.randperm(positions.numel(), generator=generator, device="cpu")[:count].sort()[0]
    return x[torch.unravel_index(picked, positions)].reshape(count, s.groups, -1).transpose(0, 1)


def _in_blocks(rows: Tensor, blocks: int) -> Tensor:
    """[group, row, term] as [group, block, term, row]. Terms are dealt out in turn."""
    padded = nn.functional.pad(rows, (0, -rows.shape[-1] % blocks))
    return torch.unflatten(padded, -1, (-1, blocks)).permute(0, 3, 2, 1).contiguous()


@dataclass(frozen=True)
class Correlations:
    """For each two terms of a block, the sum of their products over `count` windows."""

    products: Tensor
    count: int

    @classmethod
    def of(cls, windows: Tensor, filters: int) -> Self:
        groups, count, terms = windows.shape
        block_terms = min(_MAX_BLOCK_TERMS, _BLOCK_TERMS_PER_FILTER * filters // groups)
        blocks = _in_blocks(windows, -(-terms // block_terms))
        return cls(blocks @ blocks.mT, count)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.products + other.products, self.count + other.count)

    def error_shares(self, scales: Tensor) -> Tensor:
        """How much of each term's error each later term takes on, if inputs have these scales."""
        products = self.products / scales / scales.mT
        energies = products.diagonal(0, -2, -1)
        # The fewer the windows, the more of a correlation is chance.
        energies += energies * (energies.shape[-1] / self.count) + _MIN_ENERGY * energies.mean()
        lower, failed = torch.linalg.cholesky_ex(products.flip(-2, -1))
        upper = lower.flip(-2, -1)
        shares: Tensor = upper / upper.diagonal(0, -2, -1)[..., None, :]
        # A block whose inputs were all zeros, or overflowed, is rounded to the nearest levels.
        return shares.where((failed == 0)[..., None, None] & shares.isfinite(), 0).mT


def weight_nudges(weight: Tensor, input_scale: Tensor, correlations: Correlations) -> Tensor:
    """An int8 row for each filter."""
    groups, blocks = correlations.products.shape[:2]
    scales = input_scale.view(groups, 1, -1).repeat_interleave(weight[0, 0].numel(), -1)
    # Step for step as packing does it, so that both find the same nearest levels.
    scaled = weight.flatten(1).unflatten(0, (groups, -1)) / (1 / scales)
    exact = _in_blocks((scaled / (scaled.abs().amax(-1, True) / 127)).nan_to_num(0, 0, 0), blocks)
    scales = _in_blocks(scales, blocks)
    shares = correlations.error_shares(scales.where(scales > 0, 1))

    errors, limits = torch.zeros_like(exact), 127 * (exact != 0).float()
    for first in range(0, exact.shape[-2], _CHUNK_TERMS):
        chunk = slice(first, first + _CHUNK_TERMS)
        wanted = exact[..., chunk, :] + shares[..., chunk, :first] @ errors[..., :first, :]
        for term, row in enumerate(wanted.unbind(-2), first):
            passed_on = shares[..., term, None, first:term] @ errors[..., first:term, :]
            limit = limits[..., term, :]
            level = (row + passed_on[..., 0, :]).round().clamp(-limit, limit)
            errors[..., term, :] = exact[..., term, :] - level
    nudges = ((exact - errors).round() - exact.round()) * exact.sign()
    rows = nudges.permute(0, 3, 2, 1).reshape(len(weight), -1)
    return rows[:, : weight[0].numel()].clamp(-127, 127).char().contiguous()
