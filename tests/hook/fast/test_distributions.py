import math
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributions as d

from cpulaunch._hook.fast import operators
from tests.hook.fast import support
from tests.hook.fast.nodes import counted_nodes  # noqa: F401
from tests.hook.fast.support import assert_like_torch, assert_raises_as_torch, installed, kinds_of_data, scattered

pytestmark = pytest.mark.usefixtures("counted_nodes")


def choice(logits):
    policy = d.Categorical(logits=logits)
    return policy.logits, policy.entropy(), policy.log_prob(logits.argmax(-1)), policy.probs, policy.entropy()


def density(value, mean, scale):
    return d.Normal(mean, scale).log_prob(value)


@pytest.mark.parametrize("shape", [(1,), (4,), (33, 2), (3, 5, 19), (70, 64)])
def test_formulas(shape):
    assert_like_torch("distributions", choice, 3 * torch.randn(shape))
    assert_like_torch(
        "distributions", density, torch.randn(shape), torch.randn(shape), (3 * torch.randn(shape[-1:])).exp()
    )


@pytest.mark.parametrize("kind", ["flat", "sparse", "offset"])
def test_kinds_of_data(kind):
    x = kinds_of_data(20, 7)[kind]
    assert_like_torch("distributions", choice, x)
    assert_like_torch("distributions", density, x, x.flip(0), torch.full((), 0.1))


@pytest.mark.parametrize("shape", [(3,), (1, 2), (500, 4), (2, 3, 40)])
def test_a_seed_draws_torchs_samples(shape):
    def drawn():
        torch.manual_seed(0)
        logits = torch.randn(shape).index_fill(-1, torch.tensor(0), -math.inf).requires_grad_()
        policies = d.Categorical(logits=logits), d.Categorical(logits.exp()), d.Categorical(logits.double().exp())
        return [policy.sample(size) for policy in policies for size in ((), (2,))], torch.rand(1)

    expected = drawn()
    with installed("distributions"), mock.patch.object(torch, "multinomial", wraps=torch.multinomial) as torchs:
        torch.testing.assert_close(drawn(), expected, rtol=0, atol=0, check_stride=True)
    assert torchs.call_count < 6


def test_masked_actions():
    def masked(logits):
        policy = d.Categorical(logits=logits + torch.tensor([0, -math.inf, 0, -1e9]))
        return policy.entropy() / 8, policy.probs

    assert_like_torch("distributions", masked, torch.randn(9, 4), second=False)


def test_other_layouts_and_unusual_calls():
    x = torch.randn(6, 5)
    assert_like_torch("distributions", lambda x: choice(scattered(x)), x, ours=None)
    assert_like_torch("distributions", density, x[None], x[:, None], x.exp(), ours=None)
    function = lambda x: d.Categorical(logits=x, validate_args=False).entropy()  # noqa: E731
    support.assert_unusual_calls_are_torchs("distributions", function, x, but=["a negated view"])
    support.assert_batched_gradients_agree("distributions", function, x)


def outcome(kind, arguments, value):
    try:
        return kind(*arguments, validate_args=True).log_prob(value).shape
    except (ValueError, RuntimeError) as error:
        return type(error), str(error)


EDGES = [0, -0.0, 1, 0.5, 2, 3, -1, 1e-45, -1e-45, 1 + 2e-7, math.inf, -math.inf, math.nan]
KINDS = {
    "normal": lambda x, **options: d.Normal(x, x, **options),
    "bernoulli": d.Bernoulli,
    "categorical": lambda x, **options: d.Categorical(x[:, None] * torch.ones(3), **options),
    "logits": lambda x, **options: d.Categorical(logits=x[:, None].expand(-1, 3).contiguous(), **options),
    "poisson": d.Poisson,
    "beta": lambda x, **options: d.Beta(x, x, **options),
    "uniform": lambda x, **options: d.Uniform(0, x, **options),
    "exponential": d.Exponential,
    "independent": lambda x, **options: d.Independent(d.Gamma(x, x, **options), 1, **options),
}


@pytest.mark.parametrize("name", KINDS)
def test_the_checks_pass_and_fail_as_torchs(name):
    pairs = [(edge, 1) for edge in EDGES] + [(0.5, edge) for edge in EDGES]
    cases = [([torch.tensor([0.5, a])], torch.tensor([1.0, b])) for a, b in pairs]
    values = [torch.tensor([1, 3]), torch.tensor([1, -1]), torch.tensor([0, 1]), torch.ones(3), torch.ones(4, 2), 1.0]
    cases += [([torch.full((2,), 0.5)], value) for value in values] + [([torch.ones(0)], torch.ones(0))]
    expected, before = [outcome(KINDS[name], *case) for case in cases], operators.ran["distributions"]
    with installed("distributions"):
        assert [outcome(KINDS[name], *case) for case in cases] == expected
    assert operators.ran["distributions"] > before or name == "uniform"
    assert len({type(each) for each in expected}) == 2


@pytest.mark.parametrize("validate", [None, True, False])
def test_a_distribution_holds_what_torchs_does(validate, monkeypatch):
    def made():
        torch.manual_seed(0)
        policy = pickle.loads(pickle.dumps(d.Categorical(logits=torch.randn(3, 4), validate_args=validate)))
        return sorted(vars(policy)), policy._validate_args, repr(policy.expand((2, 3))), policy.sample().tolist()

    monkeypatch.setattr(d.Distribution, "_validate_args", True)  # torch.compile switches it off for good
    expected = made()
    with installed("distributions"):
        assert made() == expected
    for arguments in (), (torch.ones(2), torch.ones(2)), (None, torch.ones(())), (None, None, None, None):
        assert_raises_as_torch("distributions", partial(d.Categorical, *arguments))
