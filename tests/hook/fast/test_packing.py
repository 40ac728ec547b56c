import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from cpulaunch._hook.fast import packing
from tests.hook.fast import support
from tests.hook.fast.support import assert_like_torch, installed, scattered

LENGTHS = [3, 11, 1, 11, 9]


@pytest.fixture(autouse=True)
def _short_sequences_are_ours(monkeypatch):
    monkeypatch.setattr(packing, "FEWEST_STEPS", 1)


def round_trip(x, batch_first=False, **options):
    packed = pack_padded_sequence(x, LENGTHS, batch_first, enforce_sorted=False)
    padded, lengths = pad_packed_sequence(packed._replace(data=packed.data.sin()), batch_first, **options)
    assert lengths.tolist() == LENGTHS and lengths.dtype is torch.int64
    return padded


@pytest.mark.parametrize("features", [(), (7,), (2, 3)])
@pytest.mark.parametrize("options", [{}, {"padding_value": -2.5, "total_length": 14}, {"batch_first": True}])
def test_it_is_torchs(features, options):
    x = scattered(torch.randn(*((5, 12) if "batch_first" in options else (12, 5)), *features))
    assert_like_torch("packing", lambda x: round_trip(x, **options), x, ours=None)


def test_it_is_one_copy():
    data, sizes = torch.randn(45, 3, requires_grad=True), torch.arange(9, 0, -1)
    with installed("packing"):
        padded = pad_packed_sequence(PackedSequence(data, sizes))[0]
    assert "IndexCopy" in padded.grad_fn.next_functions[0][0].name()


def test_unusual_calls_and_errors_are_torchs():
    sizes = torch.arange(9, 0, -1)

    def pad(data, sizes=sizes, steps=9):
        return torch._pad_packed_sequence(data, sizes, False, 0.0, steps)[0]

    support.assert_unusual_calls_are_torchs("packing", pad, torch.randn(45, 3))
    for bad in [(torch.ones(44, 3),), (torch.ones(45, 3), sizes.flip(0)), (torch.ones(45, 3), sizes, 8)]:
        support.assert_raises_as_torch("packing", lambda bad=bad: pad(*bad))
