"""Drop-ins for `torch.nn.functional`'s 1-D and 2-D convolutions."""

from torch import Tensor

from . import _ops
from ._activations import Activation
from ._arguments import Sizes, encode_options, make_settings, per_dimension


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
    layout: str = "NCL",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv1d`, on our kernels.

    Args:
        activation: Fused into the output: a name such as `"gelu"`, or a module such as
            `nn.LeakyReLU(0.1)`.
        layout: With `"NLC"`, the input and the output have channels as their last dimension.
        algorithm: `"auto"` may save multiplications. `"im2col"` computes each output as one
            plain dot product.
        fast_math: Lets a float32 layer multiply in bfloat16, where that is faster on this CPU.

    >>> conv1d(torch.ones(1, 2, 4), torch.ones(1, 2, 3), padding="same", activation="relu")
    tensor([[[4., 6., 6., 4.]]])
    """
    options = encode_options(1, activation, layout, algorithm, fast_math)
    settings = make_settings(1, weight, stride, padding, dilation, groups, 0, options)
    return _ops.conv(input, weight, bias, settings)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: Activation = None,
    layout: str = "NCHW",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv2d`, on our kernels.

    The options are those of `conv1d`, with `layout` either `"NCHW"` or `"NHWC"`.

    >>> conv2d(torch.ones(1, 8, 8, 3), torch.ones(16, 3, 3, 3), layout="NHWC").shape
    torch.Size([1, 6, 6, 16])
    """
    options = encode_options(2, activation, layout, algorithm, fast_math)
    settings = make_settings(2, weight, stride, padding, dilation, groups, 0, options)
    return _ops.conv(input, weight, bias, settings)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: Activation = None,
    layout: str = "NCL",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`, on our kernels, with the options of `conv1d`.

    >>> conv_transpose1d(torch.ones(1, 1, 2), torch.ones(1, 1, 3), stride=2)
    tensor([[[1., 1., 2., 1., 1.]]])
    """
    options = encode_options(1, activation, layout, algorithm, fast_math)
    extra = per_dimension("output_padding", output_padding, 1)
    settings = make_settings(1, weight, stride, padding, dilation, groups, 0, options, extra)
    return _ops.conv(input, weight, bias, settings)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    activation: Activation = None,
    layout: str = "NCHW",
    algorithm: str = "auto",
    fast_math: bool = False,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`, on our kernels, with the options of `conv2d`.

    >>> conv_transpose2d(torch.ones(1, 8, 5, 5), torch.ones(8, 3, 4, 4), None, 2, 1).shape
    torch.Size([1, 3, 10, 10])
    """
    options = encode_options(2, activation, layout, algorithm, fast_math)
    extra = per_dimension("output_padding", output_padding, 2)
    settings = make_settings(2, weight, stride, padding, dilation, groups, 0, options, extra)
    return _ops.conv(input, weight, bias, settings)
