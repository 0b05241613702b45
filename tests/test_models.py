"""convert, freeze and revert, on modules as real models hold them."""

import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from reference import assert_accurate, assert_runs_on_aten, assert_runs_on_our_kernels, exact
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from torch_im2col import Conv1d, convert, freeze, revert

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class Casting(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight.to(x.dtype), bias)


class WithClashingNames(nn.Conv1d):
    def __init__(self, *args):
        super().__init__(*args)
        self.activation, self.layout, self.algorithm = nn.Tanh(), "own", 3

    def forward(self, x):
        return self.activation(super().forward(x))


class Standardised(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight - self.weight.mean(), self.bias)


def plain():
    return nn.Conv1d(16, 16, 3)


def hooked():
    conv = plain()
    conv.register_forward_hook(negate_output)
    return conv


def negate_output(_module, _args, output):
    return -output


def shared():
    conv = plain()
    return nn.Sequential(conv, nn.ReLU(), conv)


ROUTED = {
    "plain": plain,
    "hooked": hooked,
    "shared": shared,
    "causal": lambda: Causal(16, 16, 3),
    "casting": lambda: Casting(16, 16, 3),
    "clashing": lambda: WithClashingNames(16, 16, 3),
    "weight_norm": lambda: parametrizations.weight_norm(plain()),
    "weight_norm of a subclass": lambda: parametrizations.weight_norm(Causal(16, 16, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(plain()).eval(),
    "weight_norm hook": lambda: nn.utils.weight_norm(plain()),
    "spectral_norm hook": lambda: nn.utils.spectral_norm(plain()).eval(),
    "pruned weight_norm hook": lambda: prune.l1_unstructured(
        nn.utils.weight_norm(plain()), "bias", 0.5
    ),
    "pruned": lambda: prune.l1_unstructured(plain(), "weight", 0.5),
}
MODELS = ROUTED | {"standardised": lambda: Standardised(16, 16, 3)}
prepared = pytest.mark.parametrize("prepare", [convert, freeze])


@prepared
@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_what_it_did(name, prepare):
    model, twin, x = MODELS[name](), MODELS[name](), torch.randn(2, 16, 200)
    # Loading leaves the hook kinds' `.weight` stale until the next call.
    model.load_state_dict(twin.state_dict())
    modules, cls = list(model.modules()), parametrize.type_before_parametrizations(model)
    assert prepare(model) is model
    assert isinstance(model, cls)
    assert set(model.modules()) <= set(modules)
    assert_accurate(model(x), twin.double()(x.double()))
    (assert_runs_on_our_kernels if name in ROUTED else assert_runs_on_aten)(lambda: model(x))


@pytest.mark.parametrize("name", MODELS)
def test_convert_keeps_the_state_and_revert_restores_the_module(name):
    model, x = MODELS[name](), torch.randn(2, 16, 20)
    expected, parameters, attributes = model(x), dict(model.named_parameters()), set(vars(model))
    keys, cls = list(model.state_dict()), parametrize.type_before_parametrizations(model)
    convert(convert(model))
    assert list(model.state_dict()) == keys
    assert all(p is parameters[key] for key, p in model.named_parameters())
    assert parametrize.type_before_parametrizations(revert(model)) is cls
    assert set(vars(model)) == attributes
    assert torch.equal(model(x), expected)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@prepared
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("name", ROUTED)
def test_copies_work_wherever_the_original_allows_them(name, duplicate, prepare):
    model, x = prepare(ROUTED[name]()), torch.randn(2, 16, 200)
    try:
        duplicate(ROUTED[name]() if prepare is convert else plain())
    except RuntimeError:
        with pytest.raises(RuntimeError):
            duplicate(model)
        return
    twin, expected = duplicate(model), model(x)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
    assert torch.equal(twin(x), expected)
    assert_runs_on_our_kernels(lambda: twin(x))
    assert_runs_on_aten(lambda: revert(twin)(x))


def test_a_pickled_subclass_loads_in_a_new_process(tmp_path, python):
    torch.save(freeze(nn.Conv1d(1, 2, 1)), tmp_path / "frozen.pt")
    torch.save(convert(nn.LazyConv1d(2, 1)), tmp_path / "lazy.pt")
    printed = python(f"""
        import torch
        for name in ("frozen", "lazy"):
            module = torch.load(f"{tmp_path}/{{name}}.pt", weights_only=False)
            print(tuple(module(torch.ones(1, 1, 3)).shape), type(module).__module__)
    """)
    assert printed == "(1, 2, 3) torch_im2col\n" * 2


@prepared
def test_preparing_a_deep_copy_leaves_the_original_alone(prepare):
    original, x = parametrizations.weight_norm(plain()), torch.randn(1, 16, 9)
    expected = original(x)
    prepare(copy.deepcopy(original))
    assert torch.equal(original(x), expected)


def test_parametrisations_can_come_and_go_after_convert():
    conv, x = convert(parametrizations.weight_norm(plain())), torch.randn(1, 16, 9)
    parametrize.remove_parametrizations(conv, "weight")
    assert type(conv) is Conv1d
    parametrizations.weight_norm(conv)
    assert_runs_on_our_kernels(lambda: conv(x))


def test_a_lazy_module_converts_and_is_frozen_only_once_it_has_run():
    model, x = nn.Sequential(plain(), nn.LazyConv1d(4, 3)), torch.randn(1, 16, 9)
    with pytest.raises(ValueError, match="lazy"):
        freeze(model)
    assert type(model[0]) is nn.Conv1d
    convert(model)(x)
    assert_runs_on_our_kernels(lambda: freeze(model)(x))
    assert type(revert(model)[1]) is nn.Conv1d


@prepared
def test_a_bad_option_changes_nothing(prepare):
    conv = plain()
    with pytest.raises(ValueError, match="algorithm"):
        prepare(conv, algorithm="fast")
    assert type(conv) is nn.Conv1d


def test_our_own_module_keeps_its_options():
    conv, x = Conv1d(16, 16, 3, activation="relu", layout="NLC"), torch.randn(1, 300, 16)
    expected = exact(x.mT, conv.weight, conv.bias).relu().mT
    for step in (convert, freeze, revert):
        assert_accurate(step(conv)(x), expected)


def test_freezing_again_keeps_a_request_for_plain_sums():
    conv, x = freeze(nn.Conv1d(64, 64, 7), algorithm="im2col"), torch.randn(1, 64, 900)
    expected = conv(x)
    assert torch.equal(freeze(conv)(x), expected)
    assert not torch.equal(freeze(conv, algorithm="auto")(x), expected)


def test_attributes_that_change_later_are_followed():
    conv, x = convert(plain()), torch.randn(1, 16, 20)
    conv(x)
    conv.stride, conv.padding = [2], (3,)
    assert_accurate(conv(x), exact(x, conv.weight, conv.bias, 2, 3))


def fused_adam_step(conv):
    conv.weight.grad = torch.ones_like(conv.weight)
    torch.optim.Adam([conv.weight], lr=0.1, fused=True).step()


def edit_in_inference_mode(conv):
    with torch.inference_mode():
        conv.weight.mul_(2)


VISIBLE_EDITS = {
    "in place": lambda conv: conv.weight.mul_(2),
    "through a view": lambda conv: conv.weight[3].zero_(),
    "in inference mode": edit_in_inference_mode,
    "assignment": lambda conv: setattr(conv, "weight", nn.Parameter(conv.weight.data.mul_(2))),
    "new data": lambda conv: setattr(conv.weight, "data", torch.randn_like(conv.weight)),
    "load": lambda conv: conv.load_state_dict(nn.Conv1d(64, 64, 7).state_dict()),
    "load by assignment": lambda conv: conv.load_state_dict(
        nn.Conv1d(64, 64, 7).state_dict(), assign=True
    ),
    "to": lambda conv: conv.to(torch.bfloat16).to(torch.float32),
    "bias": lambda conv: conv.bias.data.add_(1),
}
HIDDEN_EDITS = {
    "data": lambda conv: conv.weight.data.mul_(2),
    "numpy": lambda conv: conv.weight.detach().numpy().fill(0.5),
    "fused optimizer": fused_adam_step,
}


@prepared
@pytest.mark.parametrize("name", VISIBLE_EDITS | HIDDEN_EDITS)
@torch.no_grad()
def test_weights_are_never_stale(name, prepare):
    conv, x = prepare(nn.Conv1d(64, 64, 7)), torch.randn(1, 64, 900)
    for _ in range(2):
        conv(x)
        (VISIBLE_EDITS | HIDDEN_EDITS)[name](conv)
        if prepare is freeze and name in HIDDEN_EDITS:
            freeze(conv)
        assert_accurate(conv(x), exact(x, conv.weight, conv.bias))


def test_a_model_made_and_frozen_in_inference_mode_sees_edits():
    with torch.inference_mode():
        conv, x = (
            freeze(parametrizations.weight_norm(nn.Conv1d(64, 64, 7))),
            torch.randn(1, 64, 900),
        )
        moved, assigned = copy.deepcopy(conv).double().float(), copy.deepcopy(conv)
        assigned.weight = nn.Parameter(conv.weight + 1)
        for model in (conv, freeze(nn.Conv1d(64, 64, 7)), copy.deepcopy(conv), moved, assigned):
            for _ in range(2):
                assert_accurate(model(x), exact(x, model.weight, model.bias))
                model.weight.mul_(2)
            assert model is assigned or model._im2col_snapshot.packed.packed_bytes > 0


@pytest.mark.parametrize("name", MODELS)
def test_a_frozen_state_dict_has_plain_keys_and_loads(name):
    model, other, x = freeze(MODELS[name]()), freeze(MODELS[name]()), torch.randn(1, 16, 99)
    assert {key.split(".")[-1] for key in model.state_dict()} == {"weight", "bias"}
    model(x)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(x), other(x))


def test_a_frozen_layer_packs_a_few_forms_once_and_saves_none():
    conv = freeze(nn.Conv1d(64, 64, 7))
    saved = io.BytesIO()
    sizes = []
    for _ in range(2):
        for length in range(7, 1500, 13):
            conv(torch.ones(1, 64, length))
        sizes.append(conv._im2col_snapshot.packed.packed_bytes)
    assert conv.weight.nbytes < sizes[0] == sizes[1] < 16 * conv.weight.nbytes
    torch.save(conv, saved)
    assert saved.tell() < 1.1 * conv.weight.nbytes


def test_a_frozen_layer_passes_gradients_through_but_refuses_its_own():
    conv, x = freeze(plain()), torch.randn(1, 16, 99, requires_grad=True)
    conv(x).sum().backward()
    assert_accurate(x.grad, torch.autograd.grad(exact(x, conv.weight).sum(), x)[0])
    conv.requires_grad_()
    for y in (conv(x), torch.compile(conv, fullgraph=True, backend="aot_eager")(x)):
        with pytest.raises(RuntimeError, match=r"frozen.*revert"):
            y.sum().backward()


def test_folding_stacked_hooks_leaves_a_shared_weight_alone():
    pruned, sharer, stacked, x = plain(), plain(), plain(), torch.randn(1, 16, 99)
    sharer.weight = pruned.weight
    prune.l1_unstructured(pruned, "weight", 0.5)
    prune.l1_unstructured(nn.utils.weight_norm(stacked), "weight_v", 0.3)
    model = nn.Sequential(pruned, sharer, stacked)
    expected = model(x)
    assert_accurate(freeze(model)(x), expected)


def test_revert_makes_trainable_again_what_was():
    conv = plain()
    conv.bias.requires_grad_(False)
    revert(freeze(freeze(conv)))(torch.randn(1, 16, 9)).sum().backward()
    assert (conv.weight.grad is not None, conv.bias.requires_grad) == (True, False)


def test_threads_share_a_frozen_model_from_its_first_call():
    conv = freeze(nn.Conv1d(64, 64, 7))
    inputs = [torch.randn(1, 64, length) for length in (8, 30, 100, 900, 901, 5000)]
    outputs, start = {}, threading.Barrier(len(inputs))

    def serve(x):
        start.wait()
        outputs[x] = [conv(x) for _ in range(20)]

    threads = [threading.Thread(target=serve, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        assert_accurate(outputs[x][0], exact(x, conv.weight, conv.bias))
        assert all(torch.equal(y, outputs[x][0]) for y in outputs[x])


def test_a_layer_of_a_large_model_is_accurate_and_keeps_its_bits_in_a_copy():
    layer, x = nn.Conv2d(256, 256, 3, 2, 1), torch.randn(1, 256, 28, 28)
    expected = copy.deepcopy(layer).double()(x.double())
    freeze(nn.Sequential(layer, nn.Conv2d(2048, 2048, 1)))
    y = layer(x)
    assert_accurate(y, expected)
    assert torch.equal(copy.deepcopy(layer)(x), y)
    layer.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x), y)
