"""The patch registry, and the private names of torch that the hook relies on."""

import importlib
import json
import pickle
import subprocess
import sys
import types

import pytest

from cpulaunch._hook.core import patching, torch_classes, torch_dispatcher, torch_internals
from tests.running import CPUS, needs_two_cpus

LIBRARY = """
from math import sqrt
def double(x, *, exact=True):
    "Twice x."
    return [2 * x]
class Base:
    def method(self): return []
    @staticmethod
    def static(x): return [x]
    alias = method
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
    undo = {name: patching.patch(name, "library:double", adding(name)) for name in ("split", "fast", "steps")}
    assert library.double(2) == ["steps", "split", "fast", 4]
    assert patching.applied()["library:double"] == ["steps", "split", "fast"]
    undo["split"]()
    assert library.double(2) == ["steps", "fast", 4]
    undo["steps"](), undo["fast"]()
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


def test_aliases_and_inherited_methods_pickle(library):
    for name in ("Base.alias", "Child.method"):
        patching.patch("steps", f"library:{name}", adding("ours"))
    for patched in (library.Base.alias, library.Child.method):
        assert pickle.loads(pickle.dumps(patched)) is patched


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
    constants = vars(torch_internals) | vars(torch_dispatcher) | vars(torch_classes)
    names = [value for name, value in constants.items() if name.isupper() and isinstance(value, str)]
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
from cpulaunch._hook.core import patching, steps
calls, events = [], []
def counting(inner):
    def counted(*args, **kwargs):
        if not torch.compiler.is_compiling():
            calls.append(inner.__name__)
        return inner(*args, **kwargs)
    return counted
for target in ("torch.nn.functional:dropout", "torch.nn.functional:gelu", "torch.nn.modules.module:Module.__call__"):
    patching.patch("fast", target, counting)
steps.on_backward(lambda loss: events.append(float(loss.detach())))
steps.on_step(lambda optimizer: events.append("step"))
import torch, torch.utils.checkpoint
patching.override_operator("fast", "aten::erfinv", "CPU", lambda x: x + 1)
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


@needs_two_cpus
def test_what_a_default_launch_patches(launch):
    script = """
        import _thread, subprocess, threading
        from _cpulaunch_hook.core.patching import applied
        seen = [sorted(applied()), _thread._count()]
        import torch
        seen.append(sorted(applied()))
        torch.nn.Linear(1, 1)
        report("seen", [*seen, sorted(applied())])
    """
    run = launch("--cpus", f"{CPUS[0]},{CPUS[1]}", "--smt", "job.py", script=script)
    without_torch, threads, with_torch, with_a_model = run.value("seen")
    assert without_torch == ["os:_Environ.setdefault"]
    assert threads == 0
    lasting = ["torch.utils.data._utils.worker:_worker_loop", "torch:set_num_threads"]
    until_first_backward = ["torch.autograd:backward", "torch.autograd:grad"]
    assert with_a_model == [*without_torch, *until_first_backward, *lasting]
    assert with_torch == sorted([*without_torch, *lasting, "torch.nn.modules.module:Module.register_parameter"])


IDENTITY = """
    import inspect, multiprocessing.util, pickle, subprocess, threading, torch
    from _cpulaunch_hook.core import patching, torch_internals

    def traits(function):
        try:
            signature = str(inspect.signature(function))
        except ValueError:
            signature = None
        return function.__name__, function.__doc__, signature

    def pickles(function):
        try:
            return pickle.loads(pickle.dumps(function)) == function
        except pickle.PicklingError:
            return False

    checked = {}
    def check():
        for target in (target for target in patching.applied() if "@" not in target):
            attribute = patching._attributes[target]
            ours = torch_internals.resolve(target)
            original = attribute.original
            if isinstance(original, (staticmethod, classmethod)):
                original = original.__get__(None, attribute.owner)
            operator = torch.jit._builtins._find_builtin
            holds = {
                "patched": ours is not original,
                "traits": traits(ours) == traits(original),
                "pickle": pickles(ours),
                "TorchScript": operator(original) in (None, operator(ours)),
            }
            checked[target] = [name for name in holds if not holds[name]]

    check()
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Dropout(), nn.Flatten(), nn.Softmax(1))
    net(torch.ones(2, 3, 8, 8)).sum().backward()
    check()
    torch.testing.assert_close(torch.jit.script(net.eval())(torch.ones(1, 3, 8, 8)), net(torch.ones(1, 3, 8, 8)))
    report("checked", checked)

    def is_ours(value):
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        return type(function) is type(check) and "/cpulaunch/_hook/" in function.__code__.co_filename

    loaded = {name: module for name, module in sys.modules.items() if type(module) is type(sys)}
    modules = [loaded[name] for name in loaded if "cpulaunch" not in name and name != "sitecustomize"]
    values = [value for module in modules for value in vars(module).values()]
    owners = modules + [value for value in values if issubclass(type(value), type) and value.__module__ != "__main__"]
    registered = {id(attribute.installed) for attribute in patching._attributes.values()}
    found = {f"{owner.__name__}.{name}": id(value) in registered
             for owner in owners for name, value in list(vars(owner).items()) if is_ours(value)}
    report("through the registry", found)
"""


@needs_two_cpus
@pytest.mark.parametrize(
    ("split", "special"), [("", "os:system"), (" --split 2", "torch.nn.modules.module:Module.__call__")]
)
def test_every_patched_name_is_to_the_script_the_original(launch, split, special):
    walltime = json.dumps({"warning": 10, "stop_signals": [10], "time_to_save": 1})
    flags = f"--cpus {CPUS[0]},{CPUS[1]} --smt --affinity compact --ddp 1 --fast --watch --force-threads --workers 1"
    flags += split
    run = launch(*flags.split(), "job.py", script=IDENTITY, env={"CPULAUNCH_HOOK_WALLTIME": walltime})
    wanted = {"torch:set_num_threads", "signal:signal", "torch.serialization:save", special}
    checked = run.value("checked")
    assert wanted < set(checked)
    assert {target: lost for target, lost in checked.items() if lost} == {}
    found = run.value("through the registry")
    assert found["signal.signal"] and [name for name in found if not found[name]] == []
    assert "switched off" not in run.err


def test_a_class_method_written_in_c_still_gets_its_class(library):
    """As `Function.apply` is, from torch 2.14 on."""
    library.Table = type("Table", (dict,), {})
    patching.patch("steps", "library:Table.fromkeys", lambda inner: lambda *args: inner(*args))
    assert type(library.Table.fromkeys("a")) is library.Table
