import pytest
import torch
import torch.nn.functional as F

from tests.hook.fast import support
from tests.hook.fast.support import assert_like_torch, installed, scattered, threads


def spread(index, source):
    return index.view(-1, *[1] * (source.dim() - 1)).expand_as(source)


SUMS = {
    "index_add": lambda target, index, source: target.index_add(0, index, source),
    "index_add_": lambda target, index, source: (target * 2).index_add_(0, index, source),
    "scatter_add": lambda target, index, source: target.scatter_add(0, spread(index, source), source),
    "scatter_add_": lambda target, index, source: (target * 2).scatter_add_(0, spread(index, source), source),
}
each_sum = pytest.mark.parametrize("name", SUMS)


def inputs(*row, rows=50, count=2000):
    return torch.randn(rows, *row), torch.randint(rows, (count,)), torch.randn(count, *row)


@each_sum
def test_sums(name):
    def function(*tensors):
        return SUMS[name](*tensors).square()

    assert_like_torch("indexing", function, *inputs(37))
    assert_like_torch("indexing", function, *inputs(4, 16, rows=1))
    assert_like_torch("indexing", function, *map(scattered, inputs(37)), ours=None)
    assert_like_torch("indexing", function, *inputs(37, count=0), ours=False)


def test_gradients_of_selected_rows():
    x, index, _ = inputs(37)
    assert_like_torch("indexing", lambda x: x[index].sin(), x)
    assert_like_torch("indexing", lambda x: x[index.view(40, 50)].sin(), x)
    assert_like_torch("indexing", lambda x: x.index_select(0, index).sin(), x)
    for other in (lambda x: x[index - 50], lambda x: x.T[:, index], lambda x: x[x[:, 0] > 0], lambda x: x[index, 3]):
        assert_like_torch("indexing", other, x, ours=None, second=False)


def test_the_sums_are_torchs_to_the_last_bit_on_any_threads():
    for target, index, source in (inputs(37, rows=7), inputs(count=70_000)):
        expected = target.index_add(0, index, source)
        for context in [threads(5), *map(support.using, support.LIBRARIES)]:
            with context, installed("indexing") as calls:
                assert torch.equal(target.index_add(0, index, source), expected) and calls


def test_a_write_is_counted_and_seen_through_views():
    target, index, source = inputs(37)
    expected, row, version = target.index_add(0, index, source), target[3], target._version
    with installed("indexing") as calls:
        assert target.index_add_(0, index, source) is target
    assert calls and target._version > version and torch.equal(row, expected[3])


@pytest.mark.parametrize("name", ["index_add", "scatter_add_"])
def test_unusual_calls_are_torchs(name):
    support.assert_unusual_calls_are_torchs("indexing", SUMS[name], *inputs(37), but=True)


@each_sum
def test_errors_are_torchs(name):
    target, index, source = inputs(37)
    for bad in [(target, index + 1, source), (target, index - 1, source), (target[:, 1:], index, source)]:
        support.assert_raises_as_torch("indexing", lambda bad=bad: SUMS[name](*bad))


def test_forbidden_writes_are_torchs():
    target, index, source = inputs(37)
    support.assert_raises_as_torch("indexing", lambda: source.index_add_(0, index, source))
    support.assert_raises_as_torch("indexing", lambda: target.requires_grad_().index_add_(0, index, source))


def embed(weight, tokens, **options):
    return F.embedding(tokens, weight, **options).square()


def table_and_tokens():
    return torch.randn(50, 37), torch.randint(50, (7, 151))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"padding_idx": -1}, {"scale_grad_by_freq": True}])
def test_options_of_embeddings(options):
    ours = "scale_grad_by_freq" not in options
    assert_like_torch("indexing", lambda *both: embed(*both, **options), *table_and_tokens(), ours=ours)


def test_odd_tokens():
    weight, tokens = table_and_tokens()
    assert_like_torch("indexing", embed, scattered(weight), scattered(tokens))
    assert_like_torch("indexing", embed, weight, tokens[:1].expand(9, -1))
    for odd in tokens.int(), tokens[:0], tokens[0, 0]:
        assert_like_torch("indexing", embed, weight, odd, ours=False, second=False)


def test_an_embeddings_sums_are_torchs_to_the_last_bit():
    given = table_and_tokens()
    expected = support.derivatives(embed, given, second=False)["gradient 0"]
    with installed("indexing"), threads(3):
        assert torch.equal(support.derivatives(embed, given, second=False)["gradient 0"], expected)


def test_unusual_embeddings_are_torchs():
    support.assert_unusual_calls_are_torchs("indexing", embed, *table_and_tokens())
    support.assert_batched_gradients_agree("indexing", embed, *table_and_tokens())
