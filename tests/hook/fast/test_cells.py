from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from cpulaunch._hook.fast import operators
from tests.hook.fast import support
from tests.hook.fast.nodes import as_function, assert_module_like_torch, counted_nodes, script  # noqa: F401
from tests.hook.fast.support import assert_raises_as_torch, installed, threads

pytestmark = pytest.mark.usefixtures("counted_nodes")

KINDS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "tanh": nn.RNNCell, "relu": partial(nn.RNNCell, nonlinearity="relu")}


class Loop(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x[..., 2, :], hx=self.cell(x[..., 1, :], self.cell(x[..., 0, :])))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("leading", "width", "hidden", "bias"), [((), 3, 5, True), ((9,), 16, 32, False), ((30,), 7, 101, True)]
)
def test_a_loop_is_torchs(kind, leading, width, hidden, bias):
    with threads(2):
        assert_module_like_torch("cells", Loop(KINDS[kind](width, hidden, bias)), torch.randn(*leading, 3, width))


def test_the_cell_state_sees_the_gradient_that_comes_through_the_hidden_state():
    def gradient():
        hidden, state = cell(x)
        state.retain_grad()
        hidden.sum().backward()
        return state.grad

    cell, x = nn.LSTMCell(3, 4), torch.randn(2, 3)
    expected = gradient()
    with installed("cells"):
        torch.testing.assert_close(gradient(), expected)


def test_unusual_calls():
    function, inputs = as_function(Loop(nn.GRUCell(3, 4)), torch.randn(2, 3, 3))
    support.assert_unusual_calls_are_torchs("cells", function, *inputs)
    support.assert_batched_gradients_agree("cells", function, *inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_scripted_and_pruned_cells_are_torchs(kind):
    cell, x = KINDS[kind](3, 4), torch.randn(2, 3)
    expected = cell(x)
    with installed("cells"):
        torch.testing.assert_close(script(cell)(x), expected)
        before = operators.ran["cells"]
        torch.testing.assert_close(prune.identity(cell, "weight_hh")(x), expected)
    assert operators.ran["cells"] == before


def test_errors():
    x, h = torch.ones(2, 3), torch.ones(2, 4)
    for arguments in [
        (x[None],),
        (h,),
        (x, (h,)),
        (x, (h, h, h)),
        (x, (h[:1], h[:1])),
        (x, (h, x)),
        (x, (h, None)),
        (x, h),
        (x.double(),),
    ]:
        assert_raises_as_torch("cells", partial(nn.LSTMCell(3, 4), *arguments))
    assert_raises_as_torch("cells", partial(nn.GRUCell(3, 4), x, (h, h)))
