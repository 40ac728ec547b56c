"""The only place that replaces an attribute of another library, or one of torch's operators."""

from __future__ import annotations

import sys

from . import torch_internals
from .imports import after_import
from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Wrap = Callable[[Any], Callable[..., Any]]

# Outermost first. What observes sees the script's own calls, and what computes is nearest to torch.
ORDER = (
    "telemetry",
    "steps",
    "walltime",
    "trial",
    "rank_checks",
    "loader",
    "split",
    "collectives",
    "gloo",
    "whole_model",
    "fast",
    "placement",
    "threads",
)
_BUILTIN = type(len)
_C_CLASS_METHOD = type(vars(dict)["fromkeys"])
_IDENTITY = ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__")


class _Layer:
    def __init__(self, feature: str, wrap: Wrap) -> None:
        self.feature, self.depth, self.wrap = feature, ORDER.index(feature), wrap
        self.inner: Any = None
        self.function: Any = None


class _Attribute:
    """One patched attribute. Its layers call each other directly, so a patch costs only its own call."""

    def __init__(self, target: str) -> None:
        self.module, _, self.path = target.partition(":")
        owner, _, self.name = self.path.rpartition(".")
        self.owner = torch_internals.resolve(f"{self.module}:{owner}")
        self.inherited = self.name not in vars(self.owner)
        self.original = self.installed = self.current()
        self.layers: list[_Layer] = []

    def current(self) -> Any:
        """As it is stored: a staticmethod is not unwrapped."""
        for holder in getattr(self.owner, "__mro__", (self.owner,)):
            if self.name in vars(holder):
                return vars(holder)[self.name]
        return getattr(self.owner, self.name)

    def install(self, layers: list[_Layer]) -> None:
        kind = type(self.original) if isinstance(self.original, (staticmethod, classmethod)) else None
        function = plain = self.original.__func__ if kind else self.original
        if isinstance(plain, _C_CLASS_METHOD):  # it takes the class first, as a classmethod's function does
            kind = classmethod
        for layer in sorted(layers, key=lambda layer: -layer.depth):
            if layer.inner is not function:
                layer.inner, layer.function = function, self._disguise(layer.wrap(function), function, plain)
            function = layer.function
        replaced, self.layers = self.installed, layers
        self.installed = self.original if not layers else kind(function) if kind else function
        setattr(self.owner, self.name, self.installed)
        if self.inherited and not layers:
            delattr(self.owner, self.name)
        package = self.module if self.path == self.name else ""
        while package := package.rpartition(".")[0]:  # torch.save is torch.serialization.save
            if vars(sys.modules[package]).get(self.name) is replaced:
                setattr(sys.modules[package], self.name, self.installed)

    def _disguise(self, function: Any, inner: Any, original: Any) -> Any:
        if function is inner or isinstance(function, type):
            return function
        code = getattr(function, "__code__", None)
        if isinstance(original, _BUILTIN):
            function = _like_builtin(function, original)
        for name in _IDENTITY:  # as functools.wraps does, whose import would cost every Python 3 ms
            if hasattr(original, name):
                setattr(function, name, getattr(original, name))
        vars(function).update({} if isinstance(original, type) else getattr(original, "__dict__", {}))
        function.__wrapped__ = original
        # pickle stores where a function is defined, and checks that it is there. An alias is not replaced there.
        if function.__qualname__ != self.path or not (self.module + ".").startswith(f"{function.__module__}."):
            function.__module__, function.__qualname__ = self.module, self.path
        if self.module.partition(".")[0] == "torch":
            torch_internals.hide_from_compilers(function, code, original)
        return function


def _like_builtin(function: Any, original: Any) -> Any:
    """Unlike a Python function, a builtin does not become a method when a class holds it."""
    import functools

    class Builtin(functools.partial):  # type: ignore[type-arg]
        def __get__(self, instance: object, owner: object = None) -> Builtin:
            return self

        def __reduce__(self) -> str:
            return str(vars(self)["__qualname__"])

        def __repr__(self) -> str:
            return repr(original)

        def __eq__(self, other: object) -> bool:
            return other is self or other is original  # __torch_function__ is handed the original

        def __hash__(self) -> int:
            return hash(original)

    return Builtin(function)


_attributes: dict[str, _Attribute] = {}
_operators: dict[str, tuple[str, Any]] = {}


def patch(feature: str, target: str, wrap: Wrap, *, optional: bool = False) -> Callable[[], None]:
    """Replace `target`, like "torch.nn.modules.module:Module.__call__", once its module is imported.

    `wrap(inner)` returns a new function, which is given the original's name, signature and pickle. It is called
    again whenever the layers below change, so state belongs outside it. A missing target costs one line on
    stderr, unless it is `optional`. Returns a function that takes the patch away.
    """
    layer, wanted = _Layer(feature, wrap), True

    def apply(module: object) -> None:
        attribute = _attributes.get(target)
        if attribute is None or attribute.current() is not attribute.installed:  # the script has patched it too
            try:
                attribute = _attributes[target] = _Attribute(target)
            except AttributeError:
                if optional:
                    return
                raise
        attribute.install([layer, *attribute.layers])

    def undo() -> None:
        nonlocal wanted
        wanted, attribute = False, _attributes.get(target)
        if attribute and layer in attribute.layers and attribute.current() is attribute.installed:
            attribute.install([other for other in attribute.layers if other is not layer])

    safely = guarded(apply, f"{feature}'s patch of {target}")
    after_import(target.partition(":")[0], lambda module: wanted and safely(module))
    return undo


def override_operator(
    feature: str, operator: str, dispatch_key: str, function: Callable[..., Any], *, with_keyset: bool = False
) -> None:
    """Make `function` the kernel of an operator like "aten::bernoulli_.float". torch must have been imported."""
    import warnings

    target = f"{operator}@{dispatch_key}"
    if target in _operators:
        raise RuntimeError(f"{_operators[target][0]} has replaced {target} already")
    namespace, _, name = operator.partition("::")
    library = sys.modules["torch"].library.Library(namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every kernel that is replaced
        library.impl(name, function, dispatch_key, with_keyset=with_keyset)
    _operators[target] = (feature, library)  # the kernel lasts as long as its library


def applied() -> dict[str, list[str]]:
    """Each target that is patched now, with its features from the outermost in."""
    found = {target: [feature] for target, (feature, _) in _operators.items()}
    for target, attribute in _attributes.items():
        if attribute.layers:
            found[target] = sorted((layer.feature for layer in attribute.layers), key=ORDER.index)
    return found
