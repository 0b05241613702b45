"""`vmap` rules. A mapped dimension joins the batch, or else the groups."""

from collections.abc import Sequence

from torch import Tensor

from ._arguments import Settings
from ._gradients import Conv, WeightGradient

type Dims = Sequence[int | None]


def _mapped_first(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def _as_groups(x: Tensor, dim: int | None, size: int, s: Settings) -> Tensor:
    channel = s.channel_dim
    return _mapped_first(x, dim, size).movedim(0, channel - 1).flatten(channel - 1, channel)


def conv(
    run: Conv,
    size: int,
    dims: Dims,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    s: Settings,
) -> tuple[Tensor, int]:
    if dims[1] is None and dims[2] is None:
        input = _mapped_first(input, dims[0], size)
        batch = input.shape[: -1 - len(s.stride)]
        return run(input.flatten(0, len(batch) - 1), weight, bias, s).unflatten(0, batch), 0
    output = run(
        _as_groups(input, dims[0], size, s),
        _mapped_first(weight, dims[1], size).flatten(0, 1),
        None if bias is None else _mapped_first(bias, dims[2], size).flatten(),
        s._replace(groups=s.groups * size),
    )
    return output.unflatten(s.channel_dim, (size, -1)), output.dim() + s.channel_dim


def weight_gradient(
    run: WeightGradient,
    size: int,
    dims: Dims,
    input: Tensor,
    grad: Tensor,
    shape: Sequence[int],
    s: Settings,
) -> tuple[Tensor, int]:
    input, grad = _as_groups(input, dims[0], size, s), _as_groups(grad, dims[1], size, s)
    result = run(input, grad, [size * shape[0], *shape[1:]], s._replace(groups=s.groups * size))
    return result.unflatten(0, (size, shape[0])), 0
