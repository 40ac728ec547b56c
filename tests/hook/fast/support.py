"""Holds a replaced operator against torch's own, in this process."""

import warnings
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from cpulaunch._hook.core import patching
from cpulaunch._hook.fast import build, native


@contextmanager
def installed(*names):
    """Within the block, these modules of kernels/ are on. Yields a list of the C sources that they have asked for."""
    operators = set(patching._operators)
    layers = {target: list(attribute.layers) for target, attribute in patching._attributes.items()}
    load, loaded = native.load, []
    try:
        for name in names:
            import_module(f"cpulaunch._hook.fast.{name}").install()
        with mock.patch.object(native, "load", lambda name: loaded.append(name) or load(name)):
            yield loaded
    finally:
        torch.nn.modules.module._global_module_registration_hooks.clear()
        patching._functions.clear()
        for target in set(patching._operators) - operators:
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
def instructions(name):
    """Within the block, the C sources are built for "AVX2" or "DEFAULT", as on another processor."""
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: name):  # noqa: SIM117
        with mock.patch.object(native, "_libraries", {}):
            yield


def without_a_compiler():
    return mock.patch.object(native, "_libraries", {path.stem: None for path in build.SOURCES.glob("*.c")})


def narrower_instructions():
    """Those that this processor has, but would not be given."""
    kinds = ["DEFAULT", "AVX2", "AVX512"]
    widest = torch.backends.cpu.get_cpu_capability()
    return kinds[: kinds.index(widest)] if widest in kinds else []


def scattered(tensor):
    """The same values, with no stride of 1 and the dimensions in reverse order."""
    room = tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1]
    return room.permute(list(reversed(range(tensor.dim())))).copy_(tensor)


def _listed(result):
    return [result] if isinstance(result, torch.Tensor) else [leaf for part in result for leaf in _listed(part)]


def _leaves(inputs, dtype):
    return [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]


def _noise(tensors):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(x.shape, generator=generator).to(x.dtype) for x in tensors]


def derivatives(function, inputs, dtype=torch.float32, second=True):
    """A function's outputs, gradients and second derivatives, each by a name."""
    inputs = _leaves(inputs, dtype)
    sources = [x for x in inputs if x.requires_grad]
    torch.manual_seed(0)
    outputs = _listed(function(*inputs))
    noise = _noise(outputs)
    options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
    found = {"output": outputs, "gradient": torch.autograd.grad(outputs, sources, noise, **options)}
    found["gradient from strides"] = torch.autograd.grad(outputs, sources, [scattered(x) for x in noise], **options)
    if second:
        noise = [x.requires_grad_() for x in noise]
        first = found["gradient with a graph"] = torch.autograd.grad(
            outputs, sources, noise, create_graph=True, **options
        )
        total = sum((x * weight).sum() for x, weight in zip(first, _noise(first)))
        found["second derivative"] = torch.autograd.grad(total, sources + noise, **options)
    found["last gradient"] = torch.autograd.grad(outputs, sources, noise, **{**options, "retain_graph": False})
    return {f"{kind} {index}": x.detach() for kind, tensors in found.items() for index, x in enumerate(tensors)}


def assert_close(got, expected, tolerance=1e-5, name=""):
    """Within `tolerance` of the largest finite value that is expected."""
    largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    options = {"rtol": 0, "atol": tolerance * largest + 1e-30, "equal_nan": True, "check_dtype": False}
    torch.testing.assert_close(got, expected, **options, msg=lambda text: f"{name}: {text}")


def assert_like_torch(name, function, *inputs, like=None, ours=True, second=True, tolerance=1e-5):
    """With kernels/NAME.py on, `function` gives what `like`, or itself, gives without it in float64.

    The outputs have torch's types and strides, and the inputs stay as they were. `ours` is whether C must have run.
    """
    before = [x.clone() for x in inputs]
    expected = derivatives(like or function, inputs, torch.float64, second)
    plain = _listed(function(*_leaves(inputs, torch.float32)))
    with installed(name) as loaded, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*autograd")
        got = derivatives(function, inputs, torch.float32, second)
        torch.manual_seed(0)
        with torch.no_grad():
            without_graph = _listed(function(*inputs))
    assert ours is None or bool(loaded) == ours
    assert list(got) == list(expected)
    for key, value in expected.items():
        assert_close(got[key], value, tolerance, key)
    for index, output in enumerate(plain):
        assert _layout(got[f"output {index}"]) == _layout(output)
        assert_close(without_graph[index], expected[f"output {index}"], tolerance, "under no_grad")
    for x, earlier in zip(inputs, before):
        torch.testing.assert_close(x, earlier, rtol=0, atol=0, equal_nan=True)


def _layout(x):
    return x.dtype, [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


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
        return forward_ad.unpack_dual(_listed(function(forward_ad.make_dual(x, torch.ones_like(x)), *rest))[0])


def _compiled(function, *inputs):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")(*inputs)


UNUSUAL = {
    "autocast": _within(lambda: torch.autocast("cpu", torch.bfloat16)),
    "a dispatch mode": _within(_Passing),
    "float64": lambda f, *xs: f(*_leaves(xs, torch.float64)),
    "a subclass": lambda f, x, *rest: f(x.as_subclass(_Subclass), *rest),
    "a negated view": lambda f, x, *rest: f(x._neg_view(), *rest),
    "forward AD": _dual,
    "func.grad": lambda f, *xs: torch.func.grad(lambda *xs: _listed(f(*xs))[0].square().sum())(*xs),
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


def assert_unusual_calls_are_torchs(name, function, *inputs, but=()):
    """Under each of UNUSUAL, the result is torch's to the last bit, or the same kind of error.

    `but` names those that reach the operator as an ordinary call, and so may differ by rounding.
    """
    failures = 0
    for title, way in UNUSUAL.items():
        expected = _outcome(way, function, inputs)
        with installed(name):
            got = _outcome(way, function, inputs)
        failures += isinstance(expected, type)
        limit = 1e-5 if title in but else 0
        if isinstance(expected, (type, list)):
            assert got == expected, title
        else:
            assert not isinstance(got, type), (title, got)
            for x, y in zip(_listed(got), _listed(expected)):
                assert type(x) is type(y), title
                torch.testing.assert_close(x, y, rtol=limit, atol=limit, equal_nan=True, msg=title)
    assert failures <= 3, "torch itself refuses most of these calls, so they show nothing"


def assert_batched_gradients_agree(name, function, *inputs):
    """`is_grads_batched` and vectorized Jacobians hand a backward pass tensors that have no memory of their own."""
    inputs = _leaves(inputs, torch.float32)
    with installed(name) as loaded:
        output = _listed(function(*inputs))[0]
        noise = torch.randn(2, *output.shape)
        (batched,) = torch.autograd.grad(output, inputs[0], noise, retain_graph=True, is_grads_batched=True)
        assert_close(batched[1], torch.autograd.grad(output, inputs[0], noise[1])[0])
    assert loaded


def assert_raises_as_torch(name, call):
    def error():
        try:
            call()
        except Exception as raised:
            return type(raised), str(raised)

    expected = error()
    with installed(name):
        assert expected and error() == expected
