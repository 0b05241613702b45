"""Real inputs for pretrained models: synthetic and recorded speech, and photographs."""

import io
import subprocess
from pathlib import Path

import soundfile
import torch
from scipy.signal import resample_poly
from skimage import data, transform
from sklearn.datasets import load_sample_images

SENTENCE = "The weather is fine today. We are going to the market, to buy some bread and milk."
SENTENCES = [
    SENTENCE,
    "He opened the door and looked into the empty room.",
    "Numbers are the same in every language of the world.",
    "It was the best of times and it was the worst of times.",
    "She said that she would come back in the morning.",
    "There is nothing more important than a good night of sleep.",
    "The doctor told him to rest for three days.",
    "We found an old map behind the picture on the wall.",
    "Her friends were waiting for her near the river.",
    "Music filled the house long after midnight.",
]


def speech_file(text=SENTENCE):
    """The bytes of a WAV file. Its pauses are exact zeros."""
    command = ["espeak-ng", "-s", "140", "-v", "en-us", "--stdout", text]
    return subprocess.run(command, check=True, capture_output=True).stdout


def speech(text=SENTENCE):
    samples, rate = soundfile.read(io.BytesIO(speech_file(text)), dtype="float32")
    return torch.from_numpy(resample_poly(samples, 16_000, rate))


def normalised(speech):
    """A batch of one, as wav2vec2 takes it."""
    return ((speech - speech.mean()) / speech.std())[None]


def calibration_speech():
    texts = (
        "Please call me back when you have the time.",
        "A small boat was sailing across the quiet lake, under a grey sky.",
        "The train leaves the station at nine.",
        "Children like to play in the garden after school.",
        "Water boils when it gets hot enough.",
        "My brother works in a large office downtown.",
    )
    return [normalised(speech(text)) for text in texts]


def recordings():
    """Three for calibration, and seven others. CMU Sphinx's test data, partly from LibriVox."""
    folder = Path("/usr/share/pocketsphinx/test/data")
    paths = [path for part in ("librivox", "cards") for path in sorted((folder / part).iterdir())]
    waves = [soundfile.read(path, dtype="float32")[0] for path in paths if path.suffix == ".wav"]
    speeches = [normalised(torch.from_numpy(wave)) for wave in waves]
    return speeches[:3], speeches[3:]


def padded(speech):
    return torch.nn.functional.pad(speech, (8_000, 16_000))


def photographs():
    return _imagenet_batch([data.astronaut(), data.chelsea(), data.coffee(), data.rocket()])


def calibration_photographs():
    others = [data.immunohistochemistry(), data.stereo_motorcycle()[0]]
    return _imagenet_batch([*load_sample_images().images, *others]).split(1)


def _imagenet_batch(images):
    batch = torch.stack([torch.from_numpy(transform.resize(i, (224, 224))) for i in images]).float()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((batch - mean) / deviation).movedim(-1, 1).contiguous()
