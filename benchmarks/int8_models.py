"""What `quantize` decides for pretrained models, and what that costs and gains on unseen inputs.

Needs `pip install --group models`, espeak-ng and pocketsphinx-testdata.
"""

import copy

import samples
import torch
import transformers
from timing import best_times

import torch_im2col


def report(model, calibration, unseen, predictions):
    quantized = torch_im2col.quantize(copy.deepcopy(model), calibration)
    frozen = torch_im2col.freeze(copy.deepcopy(model))
    decisions = torch_im2col.quantization_report(quantized)
    print(f"\n{decisions}\n{sum(d.int8 for d in decisions.values())} of {len(decisions)} in int8")
    for x in unseen:
        before, after = model(x).logits, quantized(x).logits
        snr = 20 * torch.log10((before - before.mean()).norm() / (after - before).norm())
        was, now = predictions(before.argmax(-1)), predictions(after.argmax(-1))
        print(f"{snr:.1f} dB", "same" if was == now else f"{was} became {now}")
    torch.set_num_threads(1)
    variants = {"aten": model, "frozen": frozen, "quantized": quantized}
    times = best_times({name: lambda m=m: m(unseen[0]) for name, m in variants.items()}, 2)
    print(*(f"{name} {time * 1e3:.1f} ms" for name, time in times.items()), sep=", ")


@torch.no_grad()
def main():
    name = "facebook/wav2vec2-base-960h"
    wav2vec2 = transformers.Wav2Vec2ForCTC.from_pretrained(name)
    decode = transformers.Wav2Vec2Processor.from_pretrained(name).batch_decode
    sentences = [samples.normalised(samples.speech(text)) for text in samples.SENTENCES]
    report(wav2vec2, samples.calibration_speech(), sentences, decode)
    calibration, unseen = samples.recordings()
    report(wav2vec2, calibration, [*unseen, *map(samples.padded, unseen)], decode)
    report(
        transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"),
        samples.calibration_photographs(),
        samples.photographs().split(1),
        torch.Tensor.tolist,
    )


if __name__ == "__main__":
    main()
