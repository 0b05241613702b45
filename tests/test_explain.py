"""explain."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_im2col
from torch_im2col import explain


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = torch_im2col.freeze(nn.Conv1d(64, 64, 7))
        self.int8 = torch_im2col.quantize(
            nn.Conv1d(64, 64, 1), [torch.randn(1, 64, 900)], include="*"
        )
        self.plain = nn.ConvTranspose1d(64, 8, 4, 2)
        self.volume = nn.Conv3d(1, 1, 1)
        self.norm, self.dropout, self.calls = nn.BatchNorm1d(8), nn.Dropout(), 0

    def forward(self, x, *, gain):
        self.calls += 1
        x = self.plain(self.int8(self.frozen(x.mul_(gain))))
        x = F.conv1d(self.dropout(self.norm(x)), self.plain.weight)
        return self.volume(x[None, None])


def test_each_call_has_its_route_and_its_algorithm_or_advice():
    report = explain(Mixed(), torch.randn(1, 64, 2000), gain=2)
    frozen, int8, plain, direct, volume = report.calls
    assert [call.module for call in report.calls] == ["frozen", "int8", "plain", "", "volume"]
    assert [call.route for call in report.calls] == ["torch_im2col"] * 2 + ["aten"] * 3
    assert frozen.detail == torch_im2col.plan((1, 64, 2000), (64, 64, 7), frozen=True).algorithm
    assert 0 < frozen.error < 5e-6 < int8.error < 0.1
    assert frozen.seconds > 0 and frozen.aten_seconds > 0
    assert "convert(" in plain.detail
    assert "enable()" in direct.detail
    assert "not 1-D or 2-D" in volume.detail
    assert 0 < report.convolution_share <= 1
    assert "2 of 5 convolutions" in str(report)
    assert len(str(report).splitlines()) == 7


def test_it_sees_what_enable_routes():
    with torch_im2col.enabled():
        calls = explain(Mixed(), torch.randn(1, 64, 50), gain=2).calls
    assert [call.route for call in calls] == ["torch_im2col"] * 4 + ["aten"]


@pytest.mark.parametrize("channels", [64, 63])
def test_the_model_its_inputs_and_the_generator_are_left_as_they_were(channels):
    model, x = Mixed(), torch.ones(1, channels, 50)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with contextlib.nullcontext() if channels == 64 else pytest.raises(RuntimeError, match="63"):
        explain(model, x, gain=2)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.calls, model.training, type(model.plain)) == (0, True, nn.ConvTranspose1d)
    assert x.eq(1).all()
    assert torch.equal(torch.get_rng_state(), generator)
    assert not nn.modules.module._global_forward_hooks
