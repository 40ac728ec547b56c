"""Fetches a DataLoader's batch at once, where the dataset only indexes tensors or arrays.

A dataset's own `__getitem__` is read, not tried: a trial would not show a random draw or a side effect.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
import warnings
from array import array
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, get_worker_info

from ..core.patching import patch
from ..core.torch_dispatcher import never_compiled
from ..core.torch_internals import FETCH_BY_INDEX
from . import handles
from .operators import ordinary, ran

FEWEST = 4  # samples
LARGEST_IN_WORKER = 1 << 12  # elements in a sample. torch stacks straight into shared memory, which saves it a copy.
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.from_numpy)
_CASTS = ("float", "long", "double", "int", "bool", "clone", "detach")


class _Unusual(Exception):
    """torch must fetch this batch, and raise any error."""


_take_rows: Any = None


def install() -> None:
    global _take_rows
    handles.connect()
    _take_rows = handles.builtin("take_rows")
    patch("fast", FETCH_BY_INDEX, _fetching)


def _fetching(one_by_one: Any) -> Any:
    at_once = never_compiled(_batch)

    def fetch(fetcher: Any, indices: Any) -> Any:
        if fetcher.auto_collation and fetcher.collate_fn is default_collate and type(indices) is list:
            try:
                batch = at_once(fetcher.dataset, indices)
                ran["batches"] += 1
                return batch
            except (_Unusual, AttributeError, LookupError, OverflowError, TypeError, ValueError):
                pass
        return one_by_one(fetcher, indices)

    return fetch


def _batch(dataset: Any, indices: list[Any]) -> Any:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if len(indices) < FEWEST or hasattr(dataset, "__getitems__"):
        raise _Unusual
    method = getattr(type(dataset), "__getitem__", None)
    if method is TensorDataset.__getitem__:
        return [_take(column, indices) for column in dataset.tensors]
    if type(method) is FunctionType:
        return _Reader(method, dataset, indices).batch()
    return _take(dataset, indices)


def _are_integers(indices: list[Any]) -> bool:
    return all(kind is int or kind.__name__ == "int64" for kind in set(map(type, indices)))


def _take(column: Any, indices: list[Any]) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and type(column) is numpy.ndarray and column.flags.writeable:
        column = torch.from_numpy(column)
    if type(column) is not torch.Tensor or column.requires_grad:
        raise _Unusual
    if (taken := _take_rows(column, column.element_size(), indices)) is not None:
        return taken
    if not ordinary(column, dtype=column.dtype) or not _are_integers(indices):
        raise _Unusual
    # From 4 dimensions on, a sample may be channels-last, and torch's batch would follow it.
    if not column.numel() or not column.dim() or (column.dim() > 4 and column.stride(-1) != 1):
        raise _Unusual
    if get_worker_info() and column.numel() > len(column) * LARGEST_IN_WORKER:
        raise _Unusual
    try:
        return column.index_select(0, torch.frombuffer(array("q", indices), dtype=torch.int64)).contiguous()
    except RuntimeError as error:  # an index is negative or too large, or the type is rare
        raise _Unusual from error


@lru_cache(64)
def _definition(method: FunctionType) -> Any:
    """None unless the source is at hand, and is still that of the code that runs."""
    code = method.__code__
    try:
        source = "".join(linecache.getlines(code.co_filename, method.__globals__))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the script has had them
            tree = ast.parse(source)
            found = [compile(tree, code.co_filename, "exec", dont_inherit=True)]
    except SyntaxError:
        return None
    for other in found:
        found += filter(inspect.iscode, other.co_consts)
    if code not in found or code.co_freevars or code.co_argcount != 2:
        return None
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return next((node for node in functions if (node.name, node.lineno) == (code.co_name, code.co_firstlineno)), None)


class _Reader:
    """Runs a `__getitem__` on all rows at once, if it does no more than index, convert and return."""

    def __init__(self, method: FunctionType, dataset: Any, rows: Any) -> None:
        self._node = _definition(method)
        if self._node is None or any("__getattribute__" in vars(kind) for kind in type(dataset).__mro__[:-1]):
            raise _Unusual
        self._dataset, self._rows, self._globals = dataset, rows, method.__globals__
        self._names = method.__code__.co_varnames  # self, the index, and the other locals
        self._columns: dict[str, Any] = {}
        self._returned: list[int] = []

    def batch(self) -> Any:
        statements = list(self._node.body)
        while statements:
            node = statements.pop(0)
            if isinstance(node, ast.Return):
                return self._collated(node.value)
            if isinstance(node, ast.If):  # as in `if self.transform:`
                statements[:0] = node.body if self._is_set(node.test) else node.orelse
            elif isinstance(node, ast.Assign) and len(node.targets) == 1:
                self._assign(node.targets[0], node.value)
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                break
        raise _Unusual

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            pairs = list(zip(target.elts, value.elts))
        if not all(getattr(name, "id", None) in self._names[2:] for name, _ in pairs):
            raise _Unusual
        self._columns.update({ast.unparse(name): self._column(part) for name, part in pairs})

    def _is_set(self, test: ast.expr) -> bool:
        left = test.left if isinstance(test, ast.Compare) else test
        value, comparison = self._attribute(left), ast.unparse(test).removeprefix(ast.unparse(left))
        if not comparison and (value is None or type(value) is bool):
            return bool(value)
        return {" is None": value is None, " is not None": value is not None}[comparison]

    def _collated(self, node: Any) -> Any:
        if isinstance(node, (ast.Tuple, ast.List)):
            return [self._collated(item) for item in node.elts]
        if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
            return {vars(key)["value"]: self._collated(value) for key, value in zip(node.keys, node.values)}
        column = torch.as_tensor(self._column(node))
        self._returned.append(column.data_ptr())
        return column.clone() if self._returned.count(column.data_ptr()) > 1 else column

    def _column(self, node: Any) -> Any:
        """A tensor or an array, as each sample would be, so that a wrong conversion fails as it would."""
        if isinstance(node, ast.Name):
            return self._columns[node.id]
        if isinstance(node, ast.Subscript) and getattr(node.slice, "id", None) == self._names[1]:
            stored = self._attribute(node.value)
            taken = _take(stored, self._rows)
            return taken if type(stored) is torch.Tensor else taken.numpy()
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in _CASTS and not node.args and not node.keywords:
                return getattr(self._column(node.func.value), node.func.attr)()
            convert = self._global(node.func)
            if convert in _CONVERSIONS and len(node.args) == 1:
                options: dict[Any, Any] = {keyword.arg: self._global(keyword.value) for keyword in node.keywords}
                if set(options) <= {"dtype"}:
                    return (torch.as_tensor if convert is torch.tensor else convert)(
                        self._column(node.args[0]), **options
                    )
        raise _Unusual

    def _attribute(self, node: Any) -> Any:
        """`self.name`, if it is stored and not computed."""
        if not isinstance(node, ast.Attribute) or getattr(node.value, "id", None) != self._names[0]:
            raise _Unusual
        if hasattr(type(self._dataset), node.attr):
            raise _Unusual
        return vars(self._dataset)[node.attr]

    def _global(self, node: Any) -> Any:
        """`module.name`."""
        name = getattr(getattr(node, "value", None), "id", "")
        if not isinstance(node, ast.Attribute) or name in self._names or type(self._globals[name]) is not ModuleType:
            raise _Unusual
        return vars(self._globals[name])[node.attr]


def samples() -> list[tuple[Any, tuple[Any, ...]]]:
    def load(*columns: Any) -> Any:
        return list(DataLoader(TensorDataset(*(column.detach() for column in columns)), 8, shuffle=True))

    return [(load, (torch.randn(20, 3), torch.arange(20)))]
