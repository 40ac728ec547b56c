import copy
import gc
import pickle
import random
import sys
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cpulaunch._hook.fast import operators, self_check
from tests.hook.fast import support
from tests.hook.fast.nodes import as_function, assert_module_like_torch, counted_nodes, script  # noqa: F401
from tests.hook.fast.support import assert_close, assert_raises_as_torch, installed, kinds_of_data, scattered, threads

pytestmark = pytest.mark.usefixtures("counted_nodes")

ACTIVATIONS = [
    *(nn.Tanh(), nn.Sigmoid(), nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SiLU()),
    *(nn.GELU(), nn.GELU("tanh"), nn.Softplus(), nn.Mish()),
]


def network(*widths, activation=ACTIVATIONS[0], bias=True):
    pairs = zip(widths, widths[1:])
    return nn.Sequential(*[part for pair in pairs for part in (nn.Linear(*pair, bias), copy.copy(activation))][:-1])


def assert_like_torch(model, x, **options):
    assert_module_like_torch("sequential", model, x, **options)


def is_fused(y):
    return type(y.grad_fn).__name__ == "FusedBackward"


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_each_activation(activation):
    assert_like_torch(network(5, 19, 32, 3, activation=activation).append(activation), 3 * torch.randn(13, 5))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_strides_and_threads(seed):
    draw = random.Random(seed)
    leading, widest = draw.choice([((), 70), ((1,), 300), ((7,), 40), ((2, 3, 5), 40), ((45,), 300), ((1003,), 60)])
    widths = [draw.choice([1, 2, 16, draw.randint(1, widest), widest, widest]) for _ in range(draw.randint(2, 4))]
    widths[-1] += 2 * (leading in ((), (1,)))  # of one number, torch's error says nothing
    x = torch.randn(*leading, widths[0] + 3)[..., 2:-1]
    with threads(draw.choice([1, 2, 3])):
        assert_like_torch(network(*widths, bias=seed % 3 > 0), x if seed % 2 else x.contiguous())


@pytest.mark.parametrize(
    ("rows", "widths", "count"), [(50, (270, 256, 10), 3), (420, (33, 200, 131), 5), (1500, (50, 50, 50), 5)]
)
def test_each_way_of_dividing_the_work(rows, widths, count):
    with threads(count):
        assert_like_torch(network(*widths), torch.randn(rows, widths[0]))


@pytest.mark.parametrize("kind", ["flat", "sparse", "offset"])
def test_kinds_of_data(kind):
    assert_like_torch(network(40, 24, 2, activation=nn.ReLU()), kinds_of_data(200, 40)[kind])


@pytest.mark.parametrize("activation", ACTIVATIONS[:5], ids=repr)
def test_nans_and_infinities_stay_in_their_rows(activation):
    model, x = network(3, 9, 2, activation=activation), torch.randn(12, 3)
    x[1, 0], x[4, 2] = torch.nan, torch.inf
    expected = model(x)
    with installed("sequential"):
        torch.testing.assert_close(model(x), expected, equal_nan=True)


def physics(model, x):
    """Three orders of derivatives, as a physics-informed network takes them."""
    u = model(x)
    (first,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return first * u + second


def adapted(model, x):
    """A step of gradient descent that is itself differentiated."""
    names, weights = zip(*model.named_parameters())
    gradients = torch.autograd.grad(model(x).square().mean(), weights, create_graph=True)
    stepped = {name: weight - gradient for name, weight, gradient in zip(names, weights, gradients)}
    return torch.func.functional_call(model, stepped, x)


def batched(model, x):
    return torch.autograd.functional.hessian(
        lambda x: model(x).square().sum(), x[:2], vectorize=True, create_graph=True
    )


@pytest.mark.parametrize("use", [physics, adapted, batched])
@pytest.mark.parametrize("activation", ACTIVATIONS[::2] + ACTIVATIONS[1:4:2], ids=repr)
def test_higher_derivatives_and_which_gradients_exist(use, activation):
    def results(dtype):
        torch.manual_seed(0)
        model, x = network(2, 11, 9, 1, activation=activation).to(dtype), torch.randn(10, 2).to(dtype).requires_grad_()
        (output := use(model, x)).square().sum().backward()
        found = {name: p.grad for name, p in (*model.named_parameters(), ("x", x)) if p.grad is not None}
        return {**found, "output": output.detach()}

    exact, torchs, before = results(torch.float64), results(torch.float32), operators.ran["sequential"]
    with installed("sequential"):
        self_check.compare(results(torch.float32), torchs, exact, 2e-6)
    assert operators.ran["sequential"] > before


@pytest.mark.parametrize("ending", [[], [nn.Tanh()], [nn.SiLU()]])
def test_a_hook_on_the_output_is_called_as_often_and_with_the_same(ending):
    def seen():
        found, y = [], model(x)
        y.register_hook(found.append)
        torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum().backward()
        return found

    model, x = network(2, 8, 1).extend(ending), torch.randn(3, 2, requires_grad=True)
    expected = seen()
    with installed("sequential"):
        torch.testing.assert_close(seen(), expected)


def test_frozen_shared_and_unknown_layers():
    def gradients():
        torch.manual_seed(0)
        shared = nn.Linear(6, 6)
        model = nn.Sequential(nn.Flatten(), *network(8, 6, 6), nn.ReLU(), nn.Tanh(), shared, nn.LayerNorm(6))
        model.extend([shared, nn.LeakyReLU(-1), shared, nn.Softplus(2), nn.Linear(6, 2), nn.ELU(), nn.Linear(2, 2)])
        for frozen in model[1], model[3].bias, model[-3], model[-1].weight:
            frozen.requires_grad_(False)
        model(input=torch.randn(5, 2, 4)).square().sum().backward()
        return [p.grad for p in model.parameters()]

    expected, before = gradients(), operators.ran["sequential"]
    with installed("sequential"):
        torch.testing.assert_close(gradients(), expected)
    assert operators.ran["sequential"] - before >= 4


def test_what_is_fused():
    with installed("sequential"):
        model, x = network(4, 8, 2), torch.randn(3, 4)
        assert len(model(x).grad_fn.next_functions) == 5 and is_fused(model[0](x))
        with torch.device("cpu"):
            assert is_fused(model(x))
        with torch.inference_mode():
            before = operators.ran["sequential"]
            assert model(x.clone()).is_inference() and operators.ran["sequential"] == before + 1
        assert not is_fused(model(x[:0])) and not is_fused(model[0](scattered(x)))
        assert not is_fused(network(600, 600, 600)(torch.randn(2, 600)))
        assert not model.requires_grad_(False)(x).requires_grad


class Doubling(nn.Tanh):
    def forward(self, x):
        return 2 * super().forward(x)


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {})) * 2 if function is torch.tanh else function(*args, **(kwargs or {}))


@contextmanager
def once(change):
    change()
    yield


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


OBSERVERS = {
    "a forward hook": lambda m: m[0].register_forward_hook(lambda _, x, y: 2 * y),
    "a hook before an activation": lambda m: m[1].register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "a backward hook": lambda m: m[1].register_full_backward_hook(lambda _, x, y: (2 * x[0],)),
    "a backward pre-hook": lambda m: m[2].register_full_backward_pre_hook(lambda _, y: (2 * y[0],)),
    "a global hook": lambda m: nn.modules.module.register_module_forward_hook(lambda _, x, y: 2 * y),
    "a subclass": lambda m: once(lambda: m.__setitem__(1, Doubling())),
    "an instance's forward": lambda m: mock.patch.object(m[2], "forward", doubled(m[2].forward)),
    "a class's forward": lambda m: mock.patch.object(nn.Tanh, "forward", doubled(nn.Tanh.forward)),
    "Linear's forward": lambda m: mock.patch.object(nn.Linear, "forward", doubled(nn.Linear.forward)),
    "Module's call": lambda m: mock.patch.object(nn.Module, "__call__", doubled(nn.Module.__call__)),
    "a function": lambda m: mock.patch.object(functional, "linear", doubled(functional.linear)),
    "a function mode": lambda m: DoublingMode(),
    "pruning": lambda m: once(lambda: prune.l1_unstructured(m[2], "weight", 0.5)),
    "a parametrization": lambda m: once(lambda: parametrizations.orthogonal(m[2])),
    "a transposed weight": lambda m: once(lambda: setattr(m[2].weight, "data", torch.randn(8, 2).T)),
    "a smaller weight": lambda m: once(lambda: m[2].register_parameter("bias", nn.Parameter(torch.ones(1)))),
    "saved tensor hooks": lambda m: torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: 2 * x),
}


@pytest.mark.parametrize("name", OBSERVERS)
def test_what_could_tell_the_difference_sees_none(name):
    def results():
        torch.manual_seed(0)
        model, x = network(4, 8, 2), torch.randn(3, 4, requires_grad=True)
        model(x)
        with OBSERVERS[name](model):
            (y := model(x)).sum().backward()
        return y, x.grad, [p.grad for p in model.parameters()]

    expected = results()
    with installed("sequential"):
        torch.testing.assert_close(results(), expected)


def test_unusual_calls():
    model, x = network(4, 8, 2), torch.randn(3, 4)
    function, inputs = as_function(model, x)
    support.assert_unusual_calls_are_torchs("sequential", function, *inputs)
    support.assert_batched_gradients_agree("sequential", function, *inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripts_traces_and_copies():
    model, x = network(4, 8, 2), torch.randn(3, 4)
    expected, graph = model(x), str(torch.fx.symbolic_trace(model).graph)
    with installed("sequential"):
        assert str(torch.fx.symbolic_trace(model).graph) == graph and torch.fx.symbolic_trace(model[0])(x).shape == (
            3,
            8,
        )
        graphs = []
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        for each in script(model), compiled, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert_close(each(x), expected)
        torch.compile(model[0].forward, backend=lambda graph, _: graphs.append(graph) or graph)(x)
        assert len(graphs) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_whose_first_pass_is_observed(reentrant):
    model, x = network(4, 8, 2), torch.randn(3, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    with installed("sequential"):
        with FlopCounterMode(display=False) as counter:
            y = checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
    assert_close(x.grad, expected)
    assert counter.get_total_flops() == 2 * 3 * (4 * 8 + 8 * 2)


def test_errors():
    model = network(4, 8, 2)
    for x in (
        torch.ones(3, 5),
        torch.ones(3, 4).double(),
        torch.ones(()),
        None,
        torch.inference_mode()(torch.ones)(3, 4),
    ):
        assert_raises_as_torch("sequential", partial(model, x))
    assert_raises_as_torch("sequential", model)
    assert_raises_as_torch("sequential", partial(nn.Sequential(model[0], model[0]), torch.ones(3, 4)))
    with installed("sequential"):
        first, second = (model(torch.ones(3, 4)).sum() for _ in range(2))
        model[0].weight.detach().add_(1), model[2].bias.detach().add_(1)  # torch needs neither
        first.backward()
        model[2].weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            second.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.backward()


def test_nothing_is_kept():
    with installed("sequential"):
        model, x = network(2, 8, 1), torch.randn(3, 2, requires_grad=True)

        def use(times):
            for _ in range(times):
                physics(model, x).sum().backward()
                with torch.no_grad():
                    model(x), model(x[:0])
            gc.collect()
            sys._clear_type_cache()  # it keeps the names that torch looks up, in the place of Nones
            return sys.getrefcount(x), sys.getrefcount(model[0].weight), sys.getrefcount(None), sys.getallocatedblocks()

        counts = torch.tensor([use(100) for _ in range(5)])
        # A leak shows in every round. The garbage of earlier tests can take a few to go.
        assert counts.diff(dim=0).abs().amin(0).lt(torch.tensor([1, 1, 50, 50])).all(), counts
        weight = weakref.ref(model[0].weight)
        model = None
        assert weight() is None
