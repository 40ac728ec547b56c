"""Reads a Python function that is nothing but arithmetic on one tensor, without running it."""

from __future__ import annotations

import ast
import inspect
import math
import operator
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
}
# What these names mean, as a tensor's methods and in the modules that follow.
_NAMES = {"tanh": math.tanh, "erf": math.erf, "sqrt": math.sqrt, "pow": math.pow, "pi": math.pi}
_MODULES = ("math", "numpy", "torch", "torch.nn.functional", "torch.special")
_POINTS = [*(step / 16.1 for step in range(-160, 161)), -1e4, -100.0, 100.0, 1e4]


class Formula:
    """A function of its last argument: assignments and a return, in numbers and the operations above."""

    def __init__(self, function: FunctionType, definition: ast.FunctionDef) -> None:
        self._function, self._definition = function, definition
        self._statements = definition.body[ast.get_docstring(definition) is not None :]
        self.variable = definition.args.args[-1].arg

    def equals(self, other: Callable[[float], float]) -> bool:
        """Whether the two agree to within fp32's rounding. These operations are smooth, so a grid can show that."""
        try:
            return all(abs(self._at(x) - other(x)) <= 1e-7 * abs(x) for x in _POINTS)
        except (ArithmeticError, LookupError, TypeError, ValueError):  # it is no formula
            return False

    def after(self, source: str = "") -> CodeType:
        """The function's code with `source` put first. Tracebacks and TorchScript still find the original text."""
        definition, original = self._definition, self._function.__code__
        added = ast.parse(source)
        for node in ast.walk(added):
            ast.copy_location(node, self._statements[0])
        body = [*definition.body[: -len(self._statements)], *added.body, *self._statements]
        changed = ast.copy_location(ast.FunctionDef(**{**vars(definition), "body": body}), definition)
        module = compile(ast.Module([changed], []), original.co_filename, "exec")
        code = next(found for found in module.co_consts if getattr(found, "co_name", None) == definition.name)
        return code.replace(co_qualname=original.co_qualname) if sys.version_info >= (3, 11) else code  # type: ignore[no-any-return]

    def _at(self, x: float) -> float:
        values = {self.variable: x}
        *assignments, last = self._statements
        for statement in assignments:
            if not (isinstance(statement, ast.Assign) and list(map(type, statement.targets)) == [ast.Name]):
                raise TypeError(statement)
            values[ast.unparse(statement.targets[0])] = self._value(statement.value, values)
        if not isinstance(last, ast.Return):
            raise TypeError(last)
        return float(self._value(last.value, values))

    def _value(self, node: Any, values: dict[str, float]) -> Any:
        if isinstance(node, ast.Constant) and isinstance(node.value, (int, float)):
            return float(node.value)
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._value(node.left, values), self._value(node.right, values))
        if isinstance(node, ast.UnaryOp):
            return _OPERATORS[type(node.op)](self._value(node.operand, values))
        if isinstance(node, ast.Name):
            if node.id in self._function.__code__.co_varnames:
                return values[node.id]
            if isinstance(module := self._function.__globals__[node.id], ModuleType):
                return module  # any other global may change
        if isinstance(node, ast.Attribute):
            owner, name = self._value(node.value, values), node.attr
            if isinstance(owner, float):
                return lambda *arguments: _NAMES[name](owner, *arguments)  # type: ignore[operator]
            if isinstance(owner, ModuleType) and owner.__name__ in _MODULES and name in _NAMES:
                return _NAMES[name]
            if isinstance(owner, ModuleType):
                path = f"{owner.__name__}.{name}"
                return float if path == "torch.tensor" else sys.modules[path]
        if isinstance(node, ast.Call) and not node.keywords:
            function = self._value(node.func, values)
            # torch.tensor() would detach a tensor, so it may only be given numbers.
            return function(*(self._value(argument, {} if function is float else values) for argument in node.args))
        raise TypeError(node)


def read(function: FunctionType) -> Formula | None:
    """None if the function has a closure or unusual arguments, or its source is gone or has changed."""
    code = function.__code__
    if code.co_freevars or code.co_kwonlyargcount or code.co_argcount not in (1, 2):
        return None
    try:
        lines, first = inspect.getsourcelines(code)
        indented = lines[0][0].isspace()
        found: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    definition = ast.increment_lineno(found.body[0] if indented else found, first - 1 - indented)
    if not (isinstance(definition, ast.FunctionDef) and definition.name == code.co_name and definition.args.args):
        return None
    formula = Formula(function, definition)
    return formula if _contents(formula.after()) == _contents(code) else None


def _contents(code: CodeType) -> object:
    return code.co_names, code.co_varnames, [value for value in code.co_consts if isinstance(value, (int, float))]
