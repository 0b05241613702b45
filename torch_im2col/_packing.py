"""`Settings` as the bytes of `PackedSettings` in C++: faster to pass than many numbers."""

import struct

import torch
from torch import Tensor

from ._arguments import Settings

SETTINGS = struct.Struct("13q2d5q")


def to_bytes(s: Settings) -> bytes:
    spare = [0] * (2 - len(s.stride))
    sizes = *s.stride, *spare, *s.padding, *spare, *spare, *s.dilation, *spare
    transposition = bool(s.output_padding), *[*s.output_padding, 0, 0][:2]
    return SETTINGS.pack(len(s.stride), *sizes, *s[3:-1], *transposition)


def from_bytes(data: bytes) -> Settings:
    rank, *n = SETTINGS.unpack(data)
    sizes = n[:rank], n[2 : 2 + 2 * rank], n[6 : 6 + rank]
    return Settings._make([*sizes, *n[8:-3], n[-2:][: rank * n[-3]]])


def pack_settings(s: Settings) -> Tensor:
    """Worth making for settings that are used again."""
    return torch.frombuffer(bytearray(to_bytes(s)), dtype=torch.int64)
