"""The other libraries, each set up in its fastest way. Every builder takes an `nn` convolution and
an input, and returns a function that runs it and one that turns that result into aten's layout.
"""

import importlib.util
import os

import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def aten(conv, x):
    return lambda: conv(x), lambda y: y


def onednn(conv, x):
    """Weights packed ahead, with channels-last data in and out: no layout change is timed."""
    flat = x.dim() == 3
    weight = conv.weight.unsqueeze(2) if flat else conv.weight
    x = (x.unsqueeze(2) if flat else x).clone(memory_format=torch.channels_last)
    padding = [0] * flat + list(conv.padding)
    stride, dilation = ([1] * flat + list(sizes) for sizes in (conv.stride, conv.dilation))
    extra = [[0] * flat + list(conv.output_padding)] if conv.transposed else []
    geometry = (padding, *extra, stride, dilation, conv.groups)
    kind = "convolution_transpose" if conv.transposed else "convolution"
    packed = getattr(torch.ops.mkldnn, f"_reorder_{kind}_weight")(weight, *geometry, x.shape)
    convolve, bias = getattr(torch.ops.mkldnn, f"_{kind}_pointwise").default, conv.bias
    return (
        lambda: convolve(x, packed, bias, *geometry, "none", [], ""),
        lambda y: y.squeeze(2) if flat else y,
    )


def onnx_model(operator, conv, x, constants):
    """One node with `conv`'s geometry, whose inputs are x and then the constant tensors."""
    from onnx import helper, numpy_helper

    stored = [numpy_helper.from_array(t.numpy(), f"c{i}") for i, t in enumerate(constants)]
    node = helper.make_node(
        operator,
        ["x", *(tensor.name for tensor in stored)],
        ["y"],
        strides=conv.stride,
        pads=conv.padding * 2,
        dilations=conv.dilation,
        group=conv.groups,
        **({"output_padding": conv.output_padding} if conv.transposed else {}),
    )
    dtype = helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
    inputs = [helper.make_tensor_value_info("x", dtype, x.shape)]
    graph = helper.make_graph(
        [node], "conv", inputs, [helper.make_tensor_value_info("y", dtype, None)], stored
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def float_model(conv, x):
    operator = "ConvTranspose" if conv.transposed else "Conv"
    return onnx_model(operator, conv, x, conv.state_dict().values())


def onnxruntime_session(model):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnxruntime(conv, x):
    session = onnxruntime_session(float_model(conv, x))
    feed = {"x": x.contiguous().numpy()}
    return lambda: session.run(None, feed)[0], torch.from_numpy


def openvino(conv, x):
    import openvino as ov

    core = ov.Core()
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    config |= {"NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
    model = core.compile_model(core.read_model(float_model(conv, x)), "CPU", config)
    request, data = model.create_infer_request(), x.contiguous().numpy()
    return lambda: request.infer(data, share_inputs=True, share_outputs=True)[0], torch.from_numpy


def installed():
    peers = {"aten": aten}
    if torch.backends.mkldnn.is_available():
        peers["onednn"] = onednn
    for peer in (onnxruntime, openvino):
        if importlib.util.find_spec(peer.__name__) and importlib.util.find_spec("onnx"):
            peers[peer.__name__] = peer
    return peers
