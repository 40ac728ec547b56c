"""Runs callbacks around the script's own imports, so that the hook never imports torch itself."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from .safety import guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_before: dict[str, list[Callable[[], None]]] = {}
_after: dict[str, list[Callable[[Any], object]]] = {}
_at_end: dict[str, list[Callable[[], None]]] = {}
_executing: set[str] = set()


def before_import(name: str, callback: Callable[[], None], at_end: Callable[[], None] | None = None) -> None:
    """Call `callback()` just before the module is first executed, and `at_end()` after it, also if it raises."""
    _at_end.setdefault(name, []).extend([guarded(at_end)] if at_end else [])
    _before.setdefault(name, []).append(guarded(callback))
    _watch()


def before_first_import(names: list[str], callback: Callable[[], None]) -> None:
    """Call `callback()` once, just before the first of these modules is executed; at once if one already was."""
    pending = [guarded(callback)]

    def call_once() -> None:
        if pending:
            pending.pop()()

    for name in names:
        if name in sys.modules:
            call_once()
        before_import(name, call_once)


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """Call `callback(module)` once the module is imported; at once if it already is."""
    if sys.modules.get(name) is not None and name not in _executing:
        guarded(callback)(sys.modules[name])
    else:
        _after.setdefault(name, []).append(guarded(callback))
        _watch()


def _watch() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Patches of torch's submodules ask for torch itself while it is still being imported.
        if name not in _before and name not in _after and name != "torch":
            return None
        finders = sys.meta_path
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs, and then leaves no trace."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        for before in _before.pop(name, ()):
            before()
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.discard(name)
            for at_end in _at_end.pop(name, ()):
                at_end()
        for after in _after.pop(name, ()):
            after(sys.modules.get(name, module))


class _LaunchersPackage:
    """Asked last, so that a cpulaunch installed beside the script wins."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "cpulaunch":
            return None
        return PathFinder.find_spec(name, [__file__.rsplit(os.sep, 4)[0]])


def provide_cpulaunch() -> None:
    """Let the script `import cpulaunch` when pipx keeps it in another environment."""
    sys.meta_path.append(_LaunchersPackage())
