"""Pretrained models give the same predictions on our kernels."""

import copy
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import assert_runs_on_our_kernels, snr_db

import torch_im2col

pytestmark = pytest.mark.external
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
    assert_freezing_keeps_the_predictions(model, samples.normalised(samples.speech()))


def test_frozen_resnet50_keeps_its_classes(samples, transformers):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_freezing_keeps_the_predictions(model, samples.photographs())


def assert_some_layers_are_int8(model):
    """Unless the CPU has no 8-bit dot product, when int8 may gain nothing."""
    decisions = torch_im2col.quantization_report(model).values()
    assert any(d.int8 for d in decisions) or "_" not in torch_im2col.cpu_capability()


@torch.no_grad()
def test_quantized_wav2vec2_keeps_each_word_that_it_heard(samples, transformers):
    name = "facebook/wav2vec2-base-960h"
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name)
    decode = transformers.Wav2Vec2Processor.from_pretrained(name).batch_decode
    # On synthetic speech the defaults may choose no layer, which would leave nothing to compare.
    calibration = samples.calibration_speech()
    quantized = torch_im2col.quantize(copy.deepcopy(model), calibration, include="*conv_layers.6")
    assert_some_layers_are_int8(quantized)
    for sentence in samples.SENTENCES:
        x = samples.normalised(samples.speech(sentence))
        before, after = model(x).logits, quantized(x).logits
        assert snr_db(after, before) > 20
        spoken = set(re.findall(r"\w+", sentence.upper()))
        heard, still_heard = (
            spoken & set(decode(y.argmax(-1))[0].split()) for y in (before, after)
        )
        assert len(heard) > len(spoken) / 2
        assert heard <= still_heard


@torch.no_grad()
def test_quantized_wav2vec2_keeps_its_transcripts_and_takes_padding(samples, transformers):
    name = "facebook/wav2vec2-base-960h"
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name)
    decode = transformers.Wav2Vec2Processor.from_pretrained(name).batch_decode
    calibration, unseen = samples.recordings()
    quantized = torch_im2col.quantize(copy.deepcopy(model), calibration)
    assert_some_layers_are_int8(quantized)
    for x in unseen:
        assert decode(quantized(x).logits.argmax(-1)) == decode(model(x).logits.argmax(-1))
    for x in map(samples.padded, unseen):
        assert snr_db(quantized(x).logits, model(x).logits) > 20


@torch.no_grad()
def test_quantized_resnet50_keeps_its_classes(samples, transformers):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    x = samples.photographs()
    expected = model(x).logits.argmax(-1)
    assert_some_layers_are_int8(torch_im2col.quantize(model, samples.calibration_photographs()))
    assert torch.equal(model(x).logits.argmax(-1), expected)


@pytest.mark.parametrize("repeats", [1, 6])
def test_the_example_transcribes_a_file_to_its_end(repeats, samples, tmp_path):
    text = f"{samples.SENTENCE} " * repeats + "Thank you for listening."
    (tmp_path / "speech.wav").write_bytes(samples.speech_file(text))
    command = [sys.executable, ROOT / "examples/transcribe.py", tmp_path / "speech.wav"]
    transcript = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "market" in transcript
    assert "listening" in transcript
