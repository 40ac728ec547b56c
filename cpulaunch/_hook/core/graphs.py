"""Reads the autograd graph of a loss, which shows what a step computes without a patch of any operator."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_NODES = 5000  # a few milliseconds


def results_of(loss: Any) -> list[tuple[str, Any]]:
    """For the nodes nearest to the loss, weights included: the name, and the `dtype` and `shape` of the result."""
    nodes, seen = [loss.grad_fn] if loss.grad_fn else [], {loss.grad_fn, None}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen and len(nodes) < _MOST_NODES:
                seen.add(earlier)
                nodes.append(earlier)
    results = ((type(node).__name__, result) for node in nodes for result in getattr(node, "_input_metadata", ()))
    return [(name, result) for name, result in results if not getattr(result, "is_nested_tensor", False)]
