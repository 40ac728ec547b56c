import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cpulaunch._hook.fast import streams
from tests.hook.fast import support
from tests.hook.fast.support import LIBRARIES, assert_like_torch, installed, scattered, threads, using

SIGMAS = 5


def factors_for(x, p):
    with installed("dropout"):
        torch.manual_seed(0)
        return F.dropout(torch.ones_like(x), p)


def dropped(*shape, p=0.5):
    with installed("dropout") as calls:
        mask = F.dropout(torch.ones(shape), p) == 0
    assert calls
    return mask


def assert_binomial(events, p):
    count = events.numel()
    assert abs(int(events.sum()) - count * p) < SIGMAS * math.sqrt(count * p * (1 - p))


def assert_independent(mask, p):
    """Each dimension's rows have the binomial variance, and no distance correlates two elements."""
    assert_binomial(mask, p)
    centred = (mask.double() - p) / math.sqrt(p * (1 - p))
    for dim in range(mask.dim()):
        sums = centred.sum(dim) / math.sqrt(mask.shape[dim])
        assert abs(sums.square().mean() - 1) < SIGMAS * math.sqrt(2.2 / sums.numel())
    correlations = torch.fft.irfft(torch.fft.rfft(centred.flatten()).abs().square()) / math.sqrt(mask.numel())
    assert correlations[1:].abs().max() < 6.5  # the largest of a million normal values is near 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(4096),
        lambda: torch.randn(67, 131),
        lambda: torch.randn(67, 131).T,
        lambda: torch.randn(3, 7, 17, 19).contiguous(memory_format=torch.channels_last),
        lambda: scattered(torch.randn(5, 33, 31)),
        lambda: torch.randn(99, 1, 1).expand(99, 1, 53),
        lambda: torch.randn(9000)[3:],
    ],
)
def test_it_multiplies_by_a_mask_in_every_derivative(make):
    x = make()
    factors = factors_for(x, 0.3)
    assert factors.unique().tolist() == F.dropout(torch.ones(99), 0.3).unique().tolist()
    assert_like_torch("dropout", lambda x: F.dropout(x, 0.3).sin(), x, like=lambda x: (x * factors).sin())


def test_in_place_it_writes_through_a_view():
    def in_place(x):
        whole = x * 1
        part = whole[1]
        assert F.dropout(part, 0.3, inplace=True) is part
        return whole

    factors = torch.stack([torch.ones(5000), factors_for(torch.ones(5000), 0.3)])
    assert_like_torch("dropout", in_place, torch.randn(2, 5000), like=lambda x: x * factors)


@pytest.mark.parametrize(
    ("shape", "p", "train"), [((0, 9), 0.5, True), ((5000,), 0, True), ((5000,), 1, True), ((5000,), 0.5, False)]
)
def test_calls_that_draw_nothing_are_torchs(shape, p, train):
    assert_like_torch("dropout", lambda x: F.dropout(x, p, train), torch.randn(shape), ours=False)


def test_dropped_infinities_become_nan_as_in_torch():
    out = factors_for(torch.ones(5000), 0.5) * math.inf
    with installed("dropout"):
        torch.manual_seed(0)
        torch.testing.assert_close(F.dropout(torch.full((5000,), math.inf)), out, equal_nan=True)


def test_unusual_calls_and_errors():
    x = torch.randn(70, 70)
    same = ["autocast", "a dispatch mode", "a subclass", "a negated view", "forward AD", "torch.compile"]
    support.assert_unusual_calls_are_torchs("dropout", lambda x: F.dropout(x, 0.3), x, ours=same)
    support.assert_batched_gradients_agree("dropout", F.dropout, x)
    support.assert_raises_as_torch("dropout", lambda: torch.dropout(x, 1.5, True))
    support.assert_raises_as_torch("dropout", lambda: F.dropout(x.clone().requires_grad_(), inplace=True))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_draws_are_independent(p):
    assert_independent(dropped(64, 128, 128, p=p), p)


@pytest.mark.parametrize("p", [3e-6, 2e-5, 1 - 2e-5])
def test_rare_events_keep_their_probability(p):
    assert_binomial(dropped(1 << 25, p=p), p)


def test_the_patterns_of_eight_draws_from_one_counter_are_independent():
    bits = dropped(1 << 17, 8).long()
    counts = (bits * 2 ** torch.arange(8)).sum(1).flatten().bincount(minlength=256).double()
    chi_square = ((counts - counts.mean()).square() / counts.mean()).sum()
    assert abs(chi_square - 255) < SIGMAS * math.sqrt(2 * 255)


def test_calls_and_neighbouring_seeds_are_independent():
    assert_independent(torch.stack([dropped(4096) for _ in range(64)]), 0.5)
    with streams.seeded_by(iter(range(64)).__next__):
        assert_independent(torch.stack([dropped(4096) for _ in range(64)]), 0.5)


def test_the_mask_follows_torchs_state_and_nothing_else():
    state = torch.get_rng_state()
    first = dropped(100_003)
    assert not torch.equal(dropped(100_003), first)
    for context in [threads(2), threads(3), torch.no_grad(), torch.inference_mode(), *map(using, LIBRARIES)]:
        torch.set_rng_state(state)
        with context:
            assert torch.equal(dropped(100_003), first)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_mask(reentrant):
    x = torch.ones(5000, requires_grad=True)
    with installed("dropout") as calls:
        out = checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=reentrant)
        F.dropout(x)
        out.sum().backward()
    assert calls and torch.equal(x.grad, 2 * out)


def test_the_mask_does_not_follow_the_layout():
    x = torch.empty(3, 7, 17, 19)
    assert torch.equal(factors_for(x.contiguous(memory_format=torch.channels_last), 0.5), factors_for(x, 0.5))


def test_a_thread_with_its_own_seeds_leaves_torchs_generator_alone():
    def draw(seed):
        with streams.seeded_by(lambda: seed):
            return F.dropout(torch.ones(200))

    state = torch.get_rng_state()
    with installed("dropout", flags=["split"]), ThreadPoolExecutor(3) as pool:
        first, second, again = pool.map(draw, [1, 2**64 - 1, 1])
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_it_reaches_the_dropout_that_torch_calls_from_cpp():
    with installed("dropout") as calls:
        torch.nn.LSTM(8, 64, 2, dropout=0.5)(torch.randn(10, 8, 8))
    assert calls


def threefry(counter, key, rounds):
    turns = [(10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)]
    key = [*key, 0x1BD11BDA ^ key[0] ^ key[1] ^ key[2] ^ key[3]]
    x = [(word + part) % 2**32 for word, part in zip(counter, key)]
    for done in range(1, rounds + 1):
        for a, b, bits in zip((0, 2), (1, 3) if done % 2 else (3, 1), turns[(done - 1) % 8]):
            x[a] = (x[a] + x[b]) % 2**32
            x[b] = (x[b] << bits | x[b] >> 32 - bits) % 2**32 ^ x[a]
        if done % 4 == 0:
            x = [(x[i] + key[(done // 4 + i) % 5] + (i == 3) * done // 4) % 2**32 for i in range(4)]
    return x


def test_the_generator_is_threefry():
    assert threefry([0] * 4, [0] * 4, 13) == [0x531C7E4F, 0x39491EE5, 0x2C855A92, 0x3D6ABF9A]  # Random123's own answer
    with installed("dropout"), streams.seeded_by(lambda: 5 << 32 | 7):
        kept = F.dropout(torch.ones(300, 8)) != 0
    for counter in range(0, 300, 7):
        words = threefry([counter, 0, 0, 0], [7, 5, 0, 0], 12)
        assert kept[counter].tolist() == [not word >> bit & 1 for bit in (31, 15) for word in words]
