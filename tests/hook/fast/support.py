"""Holds a replaced operator against torch's own, in this process."""

import os
import warnings
from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from cpulaunch._hook.core import library, patching
from cpulaunch._hook.fast import native, operators, self_check, timing
from cpulaunch._hook.fast.families import FAMILIES
from cpulaunch._hook.fast.self_check import leaves, listed, noise_like

_KINDS = ["baseline", "avx2", "avx512"]
WIDTHS = _KINDS[: _KINDS.index(native.torchs_width()) + 1]
# Widest first. scripts/check_native.py names a library of its own instead.
LIBRARIES = [os.path.join(library.FOLDER, library.kernels_file(width)) for width in reversed(WIDTHS)]
LIBRARIES = [os.environ["TEST_LIBRARY"]] if "TEST_LIBRARY" in os.environ else LIBRARIES
native.load(LIBRARIES[0])


class _Calls(Counter):
    def __setitem__(self, name, count):
        if not name.startswith("gate_"):
            super().__setitem__(name, count)


@contextmanager
def installed(*families, flags=None, timed=False):
    """Within the block, these families are on. Yields the number of calls of each C function."""
    earlier = set(patching._operators)
    layers = {target: list(attribute.layers) for target, attribute in patching._attributes.items()}
    flags = {switch for family in families for switch in FAMILIES[family]} if flags is None else flags
    try:
        operators.flags.update(flags)
        for family in families:
            import_module(f"cpulaunch._hook.fast.{family}").install()
        with mock.patch.object(native, "calls", _Calls()) as calls, mock.patch.object(timing, "enabled", timed):
            yield calls
    finally:
        operators.flags.clear()
        operators.kernels.clear()
        for target in set(patching._operators) - earlier:
            patching._operators.pop(target)[1]._destroy()
        for target, attribute in patching._attributes.items():
            if attribute.layers != layers.get(target, []):
                attribute.install(layers.get(target, []))


@contextmanager
def threads(count):
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


@contextmanager
def using(path):
    """Within the block, C comes from this one of LIBRARIES."""
    earlier = native.paths[-1]
    native.load(path)
    try:
        yield
    finally:
        native.load(earlier)


def kinds_of_data(*shape):
    """What exposes a careless sum: a flat background, mostly zeros, and a large offset."""
    flat, patch = torch.full(shape, 0.7), torch.rand(shape) < 0.02
    return {
        "normal": torch.randn(shape),
        "flat": flat + patch * torch.rand(shape),
        "sparse": patch * torch.randn(shape),
        "offset": 288 + torch.randn(shape),
    }


def scattered(tensor):
    """The same values, with no stride of 1 and the dimensions in reverse order."""
    room = tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1]
    return room.permute(list(reversed(range(tensor.dim())))).copy_(tensor)


def derivatives(function, inputs, dtype=None, second=True):
    """A function's outputs, gradients and second derivatives, each by a name."""
    inputs = leaves(inputs, dtype)
    sources = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    torch.manual_seed(0)
    found = {"output": listed(function(*inputs))}
    outputs = [x for x in found["output"] if x.requires_grad]
    noise = noise_like(outputs)
    options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
    if outputs:
        found["gradient"] = torch.autograd.grad(outputs, sources, noise, **options)
        found["strided gradient"] = torch.autograd.grad(outputs, sources, [scattered(x) for x in noise], **options)
        if second:
            noise = [x.requires_grad_() for x in noise]
            first = found["graph's gradient"] = torch.autograd.grad(
                outputs, sources, noise, create_graph=True, **options
            )
            total = sum((x * weight).sum() for x, weight in zip(first, noise_like(first)))
            found["second derivative"] = torch.autograd.grad(total, sources + noise, **options)
        found["last gradient"] = torch.autograd.grad(outputs, sources, noise, **{**options, "retain_graph": False})
    torch.manual_seed(0)
    with torch.no_grad():
        found["output under no_grad"] = listed(function(*leaves(inputs)))
    return {f"{kind} {index}": x.detach() for kind, tensors in found.items() for index, x in enumerate(tensors)}


def kept_by_autograd(function, inputs):
    """The places of the inputs and outputs that a script must not write to before the backward pass."""
    inputs, saved = leaves(inputs), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: None):
        tensors = [x for x in (*inputs, *listed(function(*inputs))) if torch.is_tensor(x)]
    kept = {x.untyped_storage().data_ptr() for x in saved if x.layout is torch.strided and x.numel()}
    return {place for place, x in enumerate(tensors) if x.untyped_storage().data_ptr() in kept}


def assert_close(got, expected, tolerance=1e-5, name=""):
    """Within `tolerance` of the largest finite value that is expected."""
    largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    options = {"rtol": 0, "atol": tolerance * largest + 1e-30, "equal_nan": True, "check_dtype": False}
    torch.testing.assert_close(got, expected, **options, msg=lambda text: f"{name}: {text}")


def assert_like_torch(family, function, *inputs, like=None, ours=True, second=True, tolerance=None, flags=None):
    """With a family on, and at each vector width, `function` is about as near to float64 as it or `like` is without.

    Outputs and gradients have torch's types, strides and NaNs, autograd keeps no input or output that torch's does not,
    and the inputs stay as they were. `ours` is whether C must have run.
    """
    families = family.split() if isinstance(family, str) else family
    module = import_module(f"cpulaunch._hook.fast.{families[0]}")
    tolerance = getattr(module, "TOLERANCE", self_check.TOLERANCE) if tolerance is None else tolerance
    exact = derivatives(like or function, inputs, torch.float64, second)
    torchs, kept = derivatives(like or function, inputs, None, second), kept_by_autograd(function, inputs)
    layouts = derivatives(function, inputs, second=False) if like else torchs
    for name in layouts.keys() & torchs.keys() if like else ():
        torchs[name] = torch.empty_like(layouts[name]).copy_(torchs[name])
    for path in LIBRARIES if ours is not False else LIBRARIES[:1]:
        with using(path), installed(*families, flags=flags) as calls, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*autograd")
            got = derivatives(_leaving_inputs_alone(function), inputs, None, second)
            assert ours is None or bool(calls) == ours, f"C was called so often: {calls}"
            assert path != LIBRARIES[0] or not (more := kept_by_autograd(function, inputs) - kept), f"keeps {more} too"
        self_check.compare(got, torchs, exact, tolerance)


def _leaving_inputs_alone(function):
    def checked(*inputs):
        before = [x.detach().clone() for x in inputs if torch.is_tensor(x)]
        result = function(*inputs)
        for x, earlier in zip(filter(torch.is_tensor, inputs), before):
            assert torch.allclose(x.detach(), earlier, rtol=0, atol=0, equal_nan=True), "an input was written to"
        return result

    return checked


class _Subclass(torch.Tensor):
    pass


class _Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def _within(context):
    def run(function, *inputs):
        with context():
            return function(*inputs)

    return run


def _dual(function, x, *rest):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(listed(function(forward_ad.make_dual(x, torch.ones_like(x)), *rest))[0])


def _compiled(function, *inputs):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")(*inputs)


UNUSUAL = {
    "autocast": _within(lambda: torch.autocast("cpu", torch.bfloat16)),
    "a dispatch mode": _within(_Passing),
    "float64": lambda f, *xs: f(*leaves(xs, torch.float64)),
    "a subclass": lambda f, x, *rest: f(x.as_subclass(_Subclass), *rest),
    "a negated view": lambda f, x, *rest: f(x._neg_view(), *rest),
    "forward AD": _dual,
    "func.grad": lambda f, *xs: torch.func.grad(lambda *xs: listed(f(*xs))[0].square().sum())(*xs),
    "vmap": lambda f, x, *rest: torch.vmap(lambda x: f(x, *rest), randomness="different")(torch.stack([x, 2 * x])),
    "torch.compile": _compiled,
    "torch.export": lambda f, *xs: _operators(torch.export.export(_Module(f), xs).run_decompositions({}).graph),
    "jit.trace": lambda f, *xs: [node.kind() for node in torch.jit.trace(f, xs, check_trace=False).graph.nodes()],
}


def _operators(graph):
    return [str(node.target) for node in graph.nodes]


def _outcome(way, function, inputs):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return way(function, *inputs)
    except Exception as error:
        return type(error)


def assert_unusual_calls_are_torchs(name, function, *inputs, but=(), ours=(), only=None):
    """Under each of UNUSUAL, the result is torch's to the last bit, or the same kind of error.

    `but` names those that reach the operator as an ordinary call, and so may differ by rounding; all, if it is True.
    `ours` names those that must give the very result of an ordinary call of ours.
    """
    failures = 0
    for title, way in UNUSUAL.items():
        if only and title not in only:
            continue
        expected = _outcome(way, function, inputs)
        with installed(*name.split()):
            got = _outcome(way, function, inputs)
            if title in ours:
                first = -inputs[0] if title == "a negated view" else inputs[0]
                plain = _outcome(lambda f, *xs: f(*xs), function, (first, *inputs[1:]))
                torch.testing.assert_close(listed(got)[0].as_subclass(torch.Tensor), plain, msg=title)
                continue
        failures += isinstance(expected, type)
        limit = 1e-5 if but is True or title in but else 0
        if isinstance(expected, (type, list)):
            assert got == expected, title
        else:
            assert not isinstance(got, type), (title, got)
            for x, y in zip(listed(got), listed(expected)):
                assert type(x) is type(y), title
                assert_close(x, y, limit * (1 if x.dtype.itemsize > 2 else 1000), title)
    assert failures <= 3, "torch itself refuses most of these calls, so they show nothing"


def assert_batched_gradients_agree(name, function, *inputs):
    """`is_grads_batched` and vectorized Jacobians hand a backward pass tensors that have no memory of their own."""
    inputs = leaves(inputs, torch.float32)
    with installed(*name.split()) as calls:
        output = listed(function(*inputs))[0]
        noise = torch.randn(2, *output.shape)
        (batched,) = torch.autograd.grad(output, inputs[0], noise, retain_graph=True, is_grads_batched=True)
        assert_close(batched[1], torch.autograd.grad(output, inputs[0], noise[1])[0])
    assert calls


def assert_raises_as_torch(name, call):
    def error():
        try:
            call()
        except Exception as raised:
            return type(raised), str(raised)

    expected = error()
    with installed(*name.split()):
        assert expected and error() == expected
