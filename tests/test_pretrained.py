"""Pretrained models give the same predictions on our kernels."""

import copy
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import assert_runs_on_our_kernels

import torch_im2col

pytestmark = pytest.mark.pretrained
ROOT = Path(__file__).parents[1]


@pytest.fixture
def samples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("samples")


@pytest.fixture
def transformers():
    return importlib.import_module("transformers")


@pytest.mark.parametrize("prepare", [torch_im2col.convert, torch_im2col.freeze])
def test_whisper_gives_the_same_tokens(prepare, samples, transformers):
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = processor(samples.speech().numpy(), sampling_rate=16_000, return_tensors="pt")
    expected = model.generate(**inputs)
    assert "market" in processor.batch_decode(expected)[0]
    assert torch.equal(prepare(model).generate(**inputs), expected)
    assert_runs_on_our_kernels(lambda: model.generate(**inputs, max_new_tokens=1))


@torch.no_grad()
def assert_freezing_keeps_the_predictions(model, x):
    exact = copy.deepcopy(model).double()(x.double()).logits
    before = model(x).logits
    after = torch_im2col.freeze(model)(x).logits
    assert torch.equal(after.argmax(-1), before.argmax(-1))
    assert (after - exact).abs().max() < 4 * (before - exact).abs().max()
    assert_runs_on_our_kernels(lambda: model(x))


def test_frozen_wav2vec2_keeps_its_transcript(samples, transformers):
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    speech = samples.speech()
    assert_freezing_keeps_the_predictions(model, (speech / speech.std())[None])


def test_frozen_resnet50_keeps_its_classes(samples, transformers):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_freezing_keeps_the_predictions(model, samples.photographs())


@pytest.mark.parametrize("repeats", [1, 6])
def test_the_example_transcribes_a_file_to_its_end(repeats, samples, tmp_path):
    text = f"{samples.SENTENCE} " * repeats + "Thank you for listening."
    (tmp_path / "speech.wav").write_bytes(samples.speech_file(text))
    command = [sys.executable, ROOT / "examples/transcribe.py", tmp_path / "speech.wav"]
    transcript = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "market" in transcript
    assert "listening" in transcript
