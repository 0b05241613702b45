"""PyTorch's and ONNX's own test cases."""

import copy
import functools
from pathlib import Path

import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from reference import assert_accurate, exact, onnx_node_cases, ours

import torch_im2col

# This import freezes torch's backend flags for the rest of the process, unless it is bracketed.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db


FUNCTIONS = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"]


def op_info(name):
    return next(op for op in op_db if op.name == f"nn.functional.{name}")


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("noncontiguous", [False, True])
def test_opinfo_samples(name, noncontiguous):
    samples = list(op_info(name).sample_inputs("cpu", torch.float32))
    assert len(samples) >= 10
    for sample in samples:
        sample = sample.noncontiguous() if noncontiguous else sample
        args = sample.input, *sample.args
        actual = getattr(torch_im2col, name)(*args, **sample.kwargs)
        assert_accurate(actual, exact(*args, transposed="transpose" in name, **sample.kwargs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck_and_gradgradcheck_on_opinfo_samples(name):
    for sample in op_info(name).sample_inputs("cpu", torch.float64, requires_grad=True):
        function = functools.partial(getattr(torch_im2col, name), **sample.kwargs)
        args = sample.input, *sample.args
        checks = {"check_batched_grad": True, "fast_mode": True}
        assert torch.autograd.gradcheck(function, args, check_forward_ad=True, **checks)
        assert torch.autograd.gradgradcheck(function, args, check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize("name", ["conv1d", "conv2d"])
def test_opinfo_errors(name):
    errors = list(op_info(name).error_inputs("cpu"))
    assert errors
    for error in errors:
        # Also in float32, since other dtypes do not reach our own checks.
        as_float32 = error.sample_input.transform(
            lambda t: t.float() if isinstance(t, torch.Tensor) and t.dtype == torch.float64 else t
        )
        for sample in (error.sample_input, as_float32):
            with pytest.raises(error.error_type):
                getattr(torch_im2col, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"])
def test_moduleinfo_samples(name):
    info = next(info for info in module_db if info.module_cls is getattr(torch.nn, name))
    samples = info.module_inputs_func(info, "cpu", torch.float32, False, False)
    assert samples
    for sample in samples:
        args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
        module, theirs = (
            getattr(torch_im2col, name)(*args, **kwargs),
            info.module_cls(*args, **kwargs),
        )
        theirs.load_state_dict(copy.deepcopy(module.state_dict()))
        (x,) = sample.forward_input.args
        assert_accurate(module(x), theirs.double()(x.double()))


def onnx_cases(operator):
    """(input, weight, bias, attributes, output) for each test of a lone 1-D or 2-D node."""
    cases = onnx_node_cases(operator)
    stored = Path(onnx.__file__).parent / "backend/test/data/pytorch-converted"
    for folder in sorted(stored.glob(f"test_{operator}[12]d*")):
        x, y = (
            numpy_helper.to_array(onnx.load_tensor(folder / f"test_data_set_0/{name}_0.pb"))
            for name in ("input", "output")
        )
        cases.append((onnx.load(folder / "model.onnx").graph, [x], [y]))
    for graph, inputs, (expected,) in cases:
        (node,) = graph.node
        stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        given = iter(inputs)
        x, weight, *bias = (
            torch.tensor(stored[n] if n in stored else next(given)) for n in node.input
        )
        options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if x.dim() < 5:
            yield x, weight, bias[0] if bias else None, options, torch.tensor(expected)


def test_onnx_conv_transpose_cases():
    cases = list(onnx_cases("ConvTranspose"))
    assert len(cases) >= 10
    for x, weight, bias, options, expected in cases:
        rank = x.dim() - 2
        stride, dilation = (options.get(key, [1] * rank) for key in ("strides", "dilations"))
        pads, extra = options.get("pads", [0] * 2 * rank), options.get("output_padding", [0] * rank)
        assert pads[:rank] == pads[rank:]
        if "output_shape" in options:
            extra = [
                expected.shape[2 + d] - (x.shape[2 + d] - 1) * stride[d] - weight.shape[2 + d]
                for d in range(rank)
            ]
        actual = ours(weight, True)(
            x, weight, bias, stride, pads[:rank], extra, options.get("group", 1), dilation
        )
        if "auto_pad" in options:  # SAME_UPPER drops one output, at the end
            actual = actual[..., :-1, :-1]
        torch.testing.assert_close(actual, expected)


def test_onnx_conv_cases():
    cases = list(onnx_cases("Conv"))
    assert len(cases) >= 20
    for x, weight, bias, options, expected in cases:
        rank = x.dim() - 2
        stride, pads = options.get("strides", [1] * rank), options.get("pads", [0] * 2 * rank)
        if "auto_pad" in options:
            totals = [
                (expected.shape[2 + d] - 1) * stride[d] + weight.shape[2 + d] - x.shape[2 + d]
                for d in range(rank)
            ]
            assert all(total % 2 == 0 for total in totals)
            pads = [total // 2 for total in totals] * 2
        assert pads[:rank] == pads[rank:]
        actual = ours(weight)(
            x,
            weight,
            bias,
            stride,
            pads[:rank],
            options.get("dilations", 1),
            options.get("group", 1),
        )
        torch.testing.assert_close(actual, expected)
