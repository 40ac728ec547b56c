from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from cpulaunch._hook.fast import rnn
from tests.hook.fast import support
from tests.hook.fast.support import assert_like_torch, installed, scattered, threads

CELLS = {"gru": nn.GRU, "lstm": nn.LSTM, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}
each_cell = pytest.mark.parametrize("cell", CELLS)


@pytest.fixture(autouse=True)
def _small_lstms_are_ours(monkeypatch):
    monkeypatch.setattr(rnn, "SMALLEST_LSTM", 0)


def as_function(module, x, lengths=None):
    """The module as a function of its input, first states and weights; and values for all of those."""
    names = [name for name, _ in module.named_parameters()]
    shape = (module.num_layers * (1 + module.bidirectional), x.shape[0 if module.batch_first else 1])
    widths = [module.proj_size or module.hidden_size, *[module.hidden_size] * isinstance(module, nn.LSTM)]

    def function(x, *tensors):
        if lengths:
            x = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
        state = tensors[:2] if len(widths) == 2 else tensors[0]
        out, last = torch.func.functional_call(module, dict(zip(names, tensors[len(widths) :])), (x, state))
        return out.data.new_zeros(()) + (out[0] if lengths else out), last

    return function, x, *(torch.randn(*shape, width) for width in widths), *(p.detach() for p in module.parameters())


def check(cell, steps=6, batch=5, hidden=21, lengths=None, second=True, **options):
    module = CELLS[cell](7, hidden, **options)
    x = torch.randn((batch, steps, 7) if module.batch_first else (steps, batch, 7))
    assert_like_torch("rnn", *as_function(module, x, lengths), second=second)


@each_cell
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
        {"bias": False, "num_layers": 3, "batch": 1, "hidden": 1 + 64},
        {"lengths": [3, 6, 1, 6, 2]},
        {"lengths": [3, 6, 1, 5, 2], "bidirectional": True, "num_layers": 2},
        {"batch": 53, "hidden": 144, "second": False},
    ],
)
def test_it_is_torchs(cell, options):
    check(cell, **options)


@each_cell
def test_strided_inputs_and_weights(cell):
    function, *inputs = as_function(CELLS[cell](7, 21, bidirectional=True), torch.randn(6, 5, 7))
    assert_like_torch("rnn", function, *map(scattered, inputs))


@pytest.mark.parametrize(
    ("count", "cell", "hidden", "batch"), [(2, "gru", 40, 31), (3, "lstm", 200, 5), (5, "gru", 120, 7)]
)
def test_threads_split_the_batch_the_units_or_both(count, cell, hidden, batch):
    module = CELLS[cell](7, hidden, bidirectional=True)
    function, *inputs = as_function(module, torch.randn(8, batch, 7), [8 - row % 7 for row in range(batch)])
    with installed("rnn") as calls:
        expected = support.derivatives(function, inputs, second=False)
        with threads(count):
            got = support.derivatives(function, inputs, second=False)
    assert calls
    for name in expected:
        support.assert_close(got[name], expected[name], name=name)


@each_cell
def test_flat_sparse_and_offset_inputs(cell):
    for x in support.kinds_of_data(6, 5, 7).values():
        assert_like_torch("rnn", *as_function(CELLS[cell](7, 43), x), second=False)


def test_saturated_and_tiny_gates():
    function, x, *rest = as_function(nn.LSTM(7, 21, bias=False), torch.randn(6, 5, 7))
    assert_like_torch("rnn", function, x * 1000, *rest, second=False)
    assert_like_torch("rnn", function, x * 1e-9, rest[0] * 1e-9, rest[1] * 1e-9, *rest[2:], second=False)


@each_cell
def test_dropout_falls_between_the_layers(cell):
    module, x = CELLS[cell](7, 21, 3, dropout=0.5), torch.randn(6, 5, 7)
    for mode in (module.train, module.eval):
        torch.manual_seed(0)
        expected = mode()(x)[0]
        torch.manual_seed(0)
        with installed("rnn") as calls:
            support.assert_close(module(x)[0], expected)
        assert calls


def test_frozen_weights_no_batch_and_a_changed_output():
    module = nn.GRU(7, 21)
    module.weight_hh_l0.requires_grad_(False)

    def function(x):
        return module.to(x.dtype)(x)[0].relu_()

    assert_like_torch("rnn", function, torch.randn(6, 7))


def test_projections_single_steps_and_empty_batches_are_torchs():
    for module, shape in [
        (nn.LSTM(7, 9, proj_size=4), (6, 2, 7)),
        (nn.GRU(7, 9), (1, 2, 7)),
        (nn.GRU(7, 9), (6, 0, 7)),
    ]:
        assert_like_torch("rnn", *as_function(module, torch.randn(shape)), ours=False, second=False)


def test_unusual_calls_and_errors_are_torchs():
    def gru(x, h, *weights):
        return torch.gru(x, h, weights, True, 1, 0.0, True, False, False)

    _, *inputs = as_function(nn.GRU(3, 4), torch.randn(4, 2, 3))
    support.assert_unusual_calls_are_torchs("rnn", gru, *inputs, but=["a subclass"])
    support.assert_batched_gradients_agree("rnn", gru, *inputs)
    support.assert_raises_as_torch("rnn", lambda: gru(inputs[0][..., :2], *inputs[1:]))
    support.assert_raises_as_torch("rnn", lambda: gru(*inputs[:-1]))


def test_a_compiled_model_may_hold_one():
    """torch.compile leaves an RNN to run eagerly, and would then take up our Python."""
    module, x = nn.GRU(3, 4), torch.randn(5, 2, 3)

    def step(x):
        module.zero_grad()
        module(x.sin())[0].sum().backward()
        return module.weight_hh_l0.grad

    expected = step(x)
    with installed("rnn") as calls:
        support.assert_close(torch.compile(step, backend="aot_eager")(x), expected)
    assert calls
