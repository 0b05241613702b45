"""Real inputs for pretrained models: speech from espeak-ng, and scikit-image's photographs."""

import io
import subprocess

import soundfile
import torch
from scipy.signal import resample_poly
from skimage import data, transform

SENTENCE = "The weather is fine today. We are going to the market, to buy some bread and milk."


def speech_file(text=SENTENCE):
    """The bytes of a WAV file. Its pauses are exact zeros."""
    command = ["espeak-ng", "-s", "140", "-v", "en-us", "--stdout", text]
    return subprocess.run(command, check=True, capture_output=True).stdout


def speech(text=SENTENCE):
    samples, rate = soundfile.read(io.BytesIO(speech_file(text)), dtype="float32")
    return torch.from_numpy(resample_poly(samples, 16_000, rate))


def photographs():
    """A batch that is normalised as for ImageNet."""
    images = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    batch = torch.stack([torch.from_numpy(transform.resize(i, (224, 224))) for i in images]).float()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((batch - mean) / deviation).movedim(-1, 1).contiguous()
