import random
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, dataloader, random_split

from tests.hook.fast.support import installed, scattered

SIZE = 21


class Pairs(Dataset):
    def __init__(self, x, y, transform=None):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        """As tutorials write it."""
        x, y = self.x[index], self.y[index]
        if self.transform is not None:
            x = self.transform(x)
        return x, y


class Converting(Pairs):
    def __getitem__(self, i):
        x = torch.from_numpy(self.x[i]).float()
        return {"x": x, "again": x, "y": [torch.tensor(self.y[i], dtype=torch.int32)]}


class Noisy(Pairs):
    def __getitem__(self, i):
        return self.x[i] + random.random()


class Shifted(Pairs):
    def __getitem__(self, i):
        i = (i + 1) % SIZE
        return self.x[i]


class Computed(Pairs):
    @property
    def noise(self):
        return torch.rand(SIZE)

    def __getitem__(self, i):
        return self.noise[i]


class Flipping(TensorDataset):
    def __getitem__(self, i):
        return super().__getitem__(i)[0].flip(0)


def tensors():
    return scattered(torch.randn(SIZE, 3, 4)), torch.randint(9, (SIZE,))


def arrays():
    return [column.double().numpy() for column in tensors()]


AT_ONCE = {
    "tensors": lambda: TensorDataset(*tensors(), torch.rand(SIZE) < 0.5, torch.rand(SIZE, 1).bfloat16()),
    "one column": lambda: TensorDataset(tensors()[0]),
    "subsets": lambda: Subset(random_split(TensorDataset(*tensors()), [17, 4])[0], np.arange(1, 16)),
    "a tensor": lambda: tensors()[0],
    "an array": lambda: arrays()[0],
    "a class over tensors": lambda: Pairs(*tensors()),
    "a class over arrays": lambda: Pairs(*arrays()),
    "conversions": lambda: Converting(*arrays()),
}
ONE_BY_ONE = {
    "a transform": lambda: Pairs(*tensors(), lambda x: x - x.mean()),
    "random": lambda: Noisy(*tensors()),
    "another index": lambda: Shifted(*tensors()),
    "a property": lambda: Computed(*tensors()),
    "a subclass": lambda: Flipping(*tensors()),
    "lists": lambda: Pairs([0.5] * SIZE, ["a"] * SIZE),
    "strings": lambda: Pairs(arrays()[0], np.array(["a"] * SIZE)),
    "gradients": lambda: TensorDataset(torch.randn(SIZE, 2, requires_grad=True)),
    "negative indices": lambda: Subset(TensorDataset(*tensors()), range(-SIZE, 0)),
    "channels-last": lambda: TensorDataset(torch.randn(SIZE, 2, 4, 4, 3).movedim(-1, 2)),
    "no columns": lambda: TensorDataset(torch.randn(SIZE, 0)),
}


def described(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return type(value)(map(described, value)) if isinstance(value, (list, tuple)) else value


def epoch(make, **options):
    torch.manual_seed(0), random.seed(0)
    return described(list(DataLoader(make(), **{"batch_size": 8, "shuffle": True, **options})))


@pytest.mark.parametrize("name", [*AT_ONCE, *ONE_BY_ONE])
def test_batches_are_torchs(name):
    make, stack = {**AT_ONCE, **ONE_BY_ONE}[name], mock.Mock(wraps=torch.stack)
    with installed("batches"), mock.patch.object(torch, "stack", stack):
        got = epoch(make)
    assert got == epoch(make)
    assert name in ONE_BY_ONE or not stack.called


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_options_of_the_loader():
    def own(samples):
        return dataloader.default_collate(samples[::-1])

    for options in {"batch_size": None}, {"collate_fn": own}, {"num_workers": 1, "multiprocessing_context": "fork"}:
        with installed("batches"):
            got = epoch(AT_ONCE["tensors"], **options)
        assert got == epoch(AT_ONCE["tensors"], **options)


def test_a_batch_shares_no_memory():
    dataset = Converting(*arrays())
    before = dataset.x.copy()
    with installed("batches"):
        batch = next(iter(DataLoader(dataset, SIZE)))
    batch["x"].zero_()
    assert batch["again"].all() and (dataset.x == before).all()


def test_errors_are_torchs():
    with installed("batches"):
        with pytest.raises(IndexError, match="index 21 is out of bounds"):
            list(DataLoader(TensorDataset(*tensors()), 8, sampler=range(SIZE + 3)))
        with pytest.raises(TypeError, match="expected np"):
            list(DataLoader(Converting(*tensors()), 7))


def test_a_source_that_was_edited_since_is_not_believed(tmp_path):
    path, source = tmp_path / "data.py", "def __getitem__(self, i):\n    return self.x[i] * 2\n"
    path.write_text(source)
    method = runpy.run_path(str(path))["__getitem__"]
    path.write_text(source.replace(" * 2", ""))
    dataset = type("Edited", (Pairs,), {"__getitem__": method})(*tensors())
    with installed("batches"):
        assert torch.equal(next(iter(DataLoader(dataset, SIZE))), 2 * dataset.x)
