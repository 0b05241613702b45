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
    geometry = (padding, stride, dilation, conv.groups)
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
    convolve, bias = torch.ops.mkldnn._convolution_pointwise.default, conv.bias
    return (
        lambda: convolve(x, packed, bias, *geometry, "none", [], ""),
        lambda y: y.squeeze(2) if flat else y,
    )


def _onnx_model(conv, x):
    from onnx import TensorProto, helper, numpy_helper

    weights = [numpy_helper.from_array(p.numpy(), name) for name, p in conv.state_dict().items()]
    node = helper.make_node(
        "Conv",
        ["x", *conv.state_dict()],
        ["y"],
        strides=conv.stride,
        pads=conv.padding * 2,
        dilations=conv.dilation,
        group=conv.groups,
    )
    graph = helper.make_graph(
        [node],
        "conv",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def onnxruntime(conv, x):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(_onnx_model(conv, x), options, ["CPUExecutionProvider"])
    feed = {"x": x.contiguous().numpy()}
    return lambda: session.run(None, feed)[0], torch.from_numpy


def openvino(conv, x):
    import openvino as ov

    core = ov.Core()
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    config |= {"NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
    model = core.compile_model(core.read_model(_onnx_model(conv, x)), "CPU", config)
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
