"""transformers' architectures, with random weights, as modules from one tensor to one tensor."""

import torch
import transformers as tf
from torch import nn


class Part(nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model, self.run = model, run

    def forward(self, x):
        return self.run(self.model, x)


def codec(model):
    """Encoder and decoder, without the quantizer's search between them."""
    return nn.Sequential(model.encoder, model.decoder)


def backbone(model):
    return Part(model, lambda m, x: m(x).pooler_output)


def hifigan():
    config = tf.SpeechT5HifiGanConfig(normalize_before=False)
    return tf.SpeechT5HifiGan(config), torch.randn(1, 188, 80)


def dac():
    config = tf.DacConfig(downsampling_ratios=[2, 4, 8, 8], sampling_rate=44100)
    return codec(tf.DacModel(config)), torch.randn(1, 1, 44032)


def encodec():
    return codec(tf.EncodecModel(tf.EncodecConfig())), torch.randn(1, 1, 120000)


def mimi():
    """The convolutional encoder and decoder, on one 80 ms frame."""
    modules = tf.MimiModel(tf.MimiConfig()).modules()
    halves = (m for m in modules if type(m).__name__ in ("MimiEncoder", "MimiDecoder"))
    return nn.Sequential(*halves), torch.randn(1, 1, 1920)


def wav2vec2():
    model = tf.Wav2Vec2Model(tf.Wav2Vec2Config(num_hidden_layers=1))
    return model.feature_extractor, torch.randn(1, 160000)


def whisper():
    encoder = tf.WhisperModel(tf.WhisperConfig(decoder_layers=1)).encoder
    return Part(encoder, lambda m, x: m(x).last_hidden_state), torch.randn(1, 80, 3000)


def resnet18():
    config = tf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return backbone(tf.ResNetModel(config)), torch.randn(1, 3, 224, 224)


def resnet50():
    return backbone(tf.ResNetModel(tf.ResNetConfig())), torch.randn(1, 3, 224, 224)


def mobilenet_v2():
    return backbone(tf.MobileNetV2Model(tf.MobileNetV2Config())), torch.randn(1, 3, 224, 224)


BUILDERS = {
    f.__name__: f
    for f in (hifigan, dac, encodec, mimi, wav2vec2, whisper, resnet18, resnet50, mobilenet_v2)
}


def build(name):
    """With weights that keep the signal's size, so that a wrong layer shows in the output."""
    torch.manual_seed(0)
    model, x = BUILDERS[name]()
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.reset_parameters()
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        if x.dim() == 4:
            model.train()(x)  # sets BatchNorm's statistics
    return model.eval().requires_grad_(False), x
