"""Converted and frozen models leave the process."""

import copy
import io

import onnx
import pytest
import torch
from reference import assert_accurate, needs_torchscript
from torch import nn

from torch_im2col import Conv1d, convert, freeze

pytestmark = [
    pytest.mark.parametrize("prepare", [convert, freeze]),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def build(prepare):
    """A model, an input, and its output in float64."""
    upsample = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(16, 8, 4, 2))
    model = nn.Sequential(Conv1d(8, 16, 4, padding="same", activation="gelu"), upsample).eval()
    x = torch.randn(2, 8, 30)
    expected = copy.deepcopy(model).double()(x.double()).detach()
    prepare(model)(x)
    return model, x, expected


def test_an_exported_program_runs_in_a_new_process(prepare, python, tmp_path):
    model, x, expected = build(prepare)
    shapes = ({2: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (x[..., :20].clone(),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(x, tmp_path / "data.pt")
    python(f"""
        import torch, torch_im2col
        model = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        path = {str(tmp_path / "data.pt")!r}
        torch.save(model(torch.load(path)), path)
    """)
    assert_accurate(torch.load(tmp_path / "data.pt"), expected)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_standard_nodes(prepare, dynamo, tmp_path):
    model, x, expected = build(prepare)
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo)
    nodes = onnx.load(path).graph.node
    assert {"Conv", "ConvTranspose"} <= {node.op_type for node in nodes}
    assert {node.domain for node in nodes} == {""}
    onnxruntime = pytest.importorskip("onnxruntime")  # it has no build for Python 3.15
    (y,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"x": x.numpy()}
    )
    assert_accurate(torch.from_numpy(y), expected)


@needs_torchscript
def test_a_traced_model_is_saved_and_loaded(prepare):
    model, x, expected = build(prepare)
    stream = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), stream)
    assert_accurate(torch.jit.load(io.BytesIO(stream.getvalue()))(x), expected)


@needs_torchscript
def test_scripting_is_refused_with_the_way_out(prepare):
    with pytest.raises(RuntimeError, match=r"torch_im2col\.revert"):
        torch.jit.script(build(prepare)[0])


@pytest.mark.external
def test_save_pretrained_round_trips(prepare, tmp_path):
    import transformers

    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=32, initializer_range=0.1)
    model, x = transformers.SpeechT5HifiGan(config).eval(), torch.randn(1, 9, 80)
    expected = model(x)
    prepare(model)(x)
    model.save_pretrained(tmp_path)
    assert torch.equal(transformers.SpeechT5HifiGan.from_pretrained(tmp_path)(x), expected)
