import pytest
import torch
from torch import nn

from cpulaunch._hook.fast import operators
from tests.hook.fast.nodes import script
from tests.hook.fast.support import installed


def test_a_profiler_gets_its_ranges():
    def step():
        optimizer.zero_grad()
        next(iter(torch.utils.data.DataLoader(range(3))))
        optimizer.step()

    optimizer = torch.optim.SGD([torch.zeros(1)])
    first = torch.optim.Adam([weight := torch.ones(2)])
    weight.grad = torch.ones(2)
    with installed("loops", "optimizers"):
        before = operators.ran["loops"]
        step()
        assert operators.ran["loops"] == before + 2
        with torch.profiler.profile() as profile:
            step()
            first.step()
    names = {event.name.partition("#")[0] for event in profile.events()}
    assert names >= {"Optimizer.step", "Optimizer.zero_grad", "enumerate(DataLoader)", "cpulaunch::fused_update"}
    assert "aten::addcdiv_" not in names


def ranged(x):
    with torch.autograd.profiler.record_function("Optimizer.of_the_script"):
        return x + 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_range_still_compiles():
    with installed("loops"):
        for function in script(ranged), torch.compile(ranged, backend="eager", fullgraph=True), ranged:
            assert function(torch.ones(())) == 2


class Hiding(nn.Linear):
    def named_modules(self, *args, **kwargs):
        return iter(())


class Reversing(nn.Sequential):
    def named_parameters(self, *args, **kwargs):
        return reversed(list(super().named_parameters(*args, **kwargs)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_parameters_come_in_torchs_order():
    shared, tied = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    tied.weight = shared.weight
    usual = nn.ModuleDict(
        {"a": nn.Sequential(nn.GRU(2, 2), shared), "b": None, "c": tied, "d": shared, "e": nn.PReLU()}
    )
    usual.scale = nn.Parameter(torch.ones(1))
    odd = Hiding(2, 2), script(nn.Linear(2, 2)), Reversing(nn.Linear(2, 2)), nn.ParameterList([torch.ones(1)])
    models = [usual, *odd, *(nn.Sequential(usual, each, nn.Linear(1, 1)) for each in odd)]

    def listed():
        return [list(map(id, model.parameters(recurse=recurse))) for model in models for recurse in (True, False)]

    expected, before = listed(), operators.ran["loops"]
    with installed("loops"):
        assert listed() == expected
    assert operators.ran["loops"] > before + 5
