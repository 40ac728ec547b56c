"""The patch registry, and the private names of torch that the hook relies on."""

import importlib
import pickle
import subprocess
import sys
import types

import pytest

from cpulaunch._hook import patching, torch_internals

LIBRARY = """
from math import sqrt
def double(x, *, exact=True):
    "Twice x."
    return [2 * x]
class Base:
    def method(self): return []
    @staticmethod
    def static(x): return [x]
class Child(Base): pass
"""


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec(LIBRARY, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(patching, "_attributes", {})
    return module


def adding(word):
    return lambda inner: lambda *args, **kwargs: [word, *inner(*args, **kwargs)]


def test_features_stack_in_the_stated_order_and_can_leave(library):
    original = library.double
    undo = {name: patching.patch(name, "library:double", adding(name)) for name in ("split", "kernels", "steps")}
    assert library.double(2) == ["steps", "split", "kernels", 4]
    assert patching.applied()["library:double"] == ["steps", "split", "kernels"]
    undo["split"]()
    assert library.double(2) == ["steps", "kernels", 4]
    undo["steps"](), undo["kernels"]()
    assert library.double is original


def test_the_scripts_own_patch_is_kept(library):
    undo = patching.patch("steps", "library:double", adding("ours"))
    library.double = adding("theirs")(library.double)
    undo()
    patching.patch("split", "library:double", adding("later"))
    assert library.double(1) == ["later", "theirs", "ours", 2]


def test_methods_keep_their_kind(library):
    undo = patching.patch("steps", "library:Child.method", adding("ours"))
    patching.patch("steps", "library:Base.static", adding("ours"))
    assert (library.Child().method(), library.Base().method(), library.Child().static(1)) == (["ours"], [], ["ours", 1])
    undo()
    assert "method" not in vars(library.Child)


def test_a_builtin_stays_one(library):
    original = library.sqrt
    patching.patch("steps", "library:sqrt", lambda inner: lambda x: -inner(x))
    assert type("Holder", (), {"root": library.sqrt})().root(4) == -2
    assert pickle.loads(pickle.dumps(library.sqrt)) is library.sqrt
    assert {original: "found"}[library.sqrt] == "found"


def test_a_missing_target_costs_one_line(library, capfd):
    patching.patch("steps", "library:gone", adding(""), optional=True)
    assert capfd.readouterr().err == ""
    patching.patch("steps", "library:gone", adding(""))
    [line] = capfd.readouterr().err.splitlines()
    assert "steps's patch of library:gone failed" in line


def test_torch_has_each_private_name():
    names = [value for name, value in vars(torch_internals).items() if name.isupper() and isinstance(value, str)]
    assert len(names) > 10
    for name in names:
        importlib.import_module(name.partition(":")[0])
        torch_internals.resolve(name)
    data = importlib.import_module("torch.utils.data")
    batches = iter(data.DataLoader(range(9), batch_size=3, num_workers=1, prefetch_factor=5))
    next(batches)
    assert vars(torch_internals.LoaderState(batches)) == {
        "workers": 1,
        "prefetch": 5,
        "iterable": False,
        "persistent": False,
        "batches_given": 1,
        "batch_size": 3,
    }


COMPILERS = """
from cpulaunch._hook import patching, steps
calls, events = [], []
def counting(inner):
    def counted(*args, **kwargs):
        if not torch.compiler.is_compiling():
            calls.append(inner.__name__)
        return inner(*args, **kwargs)
    return counted
for target in ("torch.nn.functional:dropout", "torch.nn.functional:gelu", "torch.nn.modules.module:Module.__call__"):
    patching.patch("kernels", target, counting)
patching.override_operator("kernels", "aten::erfinv", "CPU", lambda x: x + 1)
steps.on_backward(lambda loss: events.append(float(loss.detach())))
steps.on_step(lambda optimizer: events.append("step"))
import torch, torch.utils.checkpoint
assert torch.zeros(1).erfinv() == 1
net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU(), torch.nn.Dropout(0.0))
x = torch.ones(2, requires_grad=True)
wanted = net(x)
assert {"dropout", "gelu", "_wrapped_call_impl"} == set(calls), calls
for compiled in (torch.jit.script(net), torch.compile(net, backend="aot_eager", fullgraph=True)):
    assert torch.equal(compiled(x), wanted)
loss = torch.utils.checkpoint.checkpoint(net, x, use_reentrant=True).sum()
loss.backward()
torch.optim.SGD(net.parameters()).step()
torch.autograd.grad(x.sum(), x)
assert events == [loss.item(), "step", 2.0], events
assert (steps.progress.backwards, steps.progress.steps) == (2, 1)
"""


def test_patches_survive_torchscript_and_torch_compile(tmp_path):
    (tmp_path / "job.py").write_text(COMPILERS)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", tmp_path / "job.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
