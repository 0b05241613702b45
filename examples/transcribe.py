"""Transcribes an audio file with Whisper, its convolutions running on torch_im2col.

Needs `pip install --group models`. Usage: python examples/transcribe.py speech.wav
"""

import argparse

import soundfile
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import torch_im2col

SAMPLE_RATE = 16_000


def read_audio(path):
    """Mono samples at Whisper's rate, from any file that libsndfile reads."""
    with open(path, "rb") as file:
        samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(axis=1), SAMPLE_RATE, rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", help="WAV, FLAC, Ogg or MP3")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a folder")
    args = parser.parse_args()
    try:
        audio = read_audio(args.audio)
    except (OSError, soundfile.LibsndfileError) as error:
        parser.error(f"cannot read {args.audio}: {error}")

    processor = WhisperProcessor.from_pretrained(args.model)
    model = WhisperForConditionalGeneration.from_pretrained(args.model)
    torch_im2col.convert(model)  # the one line that changes

    # Past 30 seconds, Whisper moves through the audio by its own timestamps.
    is_long = len(audio) > processor.feature_extractor.n_samples
    inputs = processor(
        audio,
        sampling_rate=SAMPLE_RATE,
        return_tensors="pt",
        return_attention_mask=True,
        truncation=False,
        padding="longest" if is_long else "max_length",
    )
    tokens = model.generate(**inputs, return_timestamps=is_long)
    print(processor.batch_decode(tokens, skip_special_tokens=True)[0].strip())


if __name__ == "__main__":
    main()
