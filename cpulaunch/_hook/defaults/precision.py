"""Says why a job is slow whose products are in 16 bits, where torch has no instructions for them."""

from __future__ import annotations

import os
import sys

from ..core.notices import notices
from ..core.steps import on_backward

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

# Values of ONEDNN_MAX_CPU_ISA. Under AVX512_CORE oneDNN still takes bfloat16, but emulates it.
_BEFORE_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")
_TOO_OLD = {"bfloat16": _BEFORE_BF16, "float16": (*_BEFORE_BF16, "AVX512_CORE_BF16")}
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "ScaledDotProduct", "MkldnnRnn", "CompiledFunction")
_FEWEST_RESULTS = 16384  # of all 16-bit products of a step; fewer cost less than Python does
_MOST_NODES = 5000  # a few milliseconds

mended = False  # by --fast
slow_dtype = ""  # "bfloat16" or "float16", from the first backward pass of such a job on


def onednn_allows(dtype: str, environ: Mapping[str, str]) -> bool:
    limit = environ.get("ONEDNN_MAX_CPU_ISA") or environ.get("DNNL_MAX_CPU_ISA", "")
    return limit.upper() not in _TOO_OLD[dtype]


def has_instructions(dtype: str) -> bool:
    """Whether torch will multiply in this type's own instructions. It has them through oneDNN alone."""
    torch = sys.modules["torch"]
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if os.uname().machine != "x86_64":
        onednn = torch.ops.mkldnn
        return bool(onednn._is_mkldnn_bf16_supported() if dtype == "bfloat16" else onednn._is_mkldnn_fp16_supported())
    # Asking oneDNN would make it read its variables, which the script may still set. AVX512-FP16 came with AMX.
    test = "_is_avx512_bf16_supported" if dtype == "bfloat16" else "_is_amx_tile_supported"
    return bool(getattr(torch.cpu, test, lambda: True)()) and onednn_allows(dtype, os.environ)


def check_first_backward() -> None:
    """Its graph shows the type of each product, also of frozen weights and under autocast. Then the patch goes."""

    def check(loss: Any) -> None:
        global slow_dtype
        unsubscribe()
        if mended or loss is None or not loss.is_cpu:
            return
        for dtype, results in _results_by_dtype(loss.grad_fn).items():
            if results >= _FEWEST_RESULTS and not has_instructions(dtype):
                slow_dtype = dtype
                notices.tell(
                    f"this job multiplies in {dtype}, for which torch has no instructions here, so it is several "
                    "times slower than in float32; --fast mends that"
                )

    unsubscribe = on_backward(check)


def _results_by_dtype(root: Any) -> dict[str, int]:
    results: dict[str, int] = {}
    nodes, seen = [root] if root else [], {root, None}
    for node in nodes:
        if type(node).__name__.startswith(_PRODUCTS):
            for result in getattr(node, "_input_metadata", ())[:1]:
                if (dtype := str(result.dtype).removeprefix("torch.")) in _TOO_OLD and not result.is_nested_tensor:
                    results[dtype] = results.get(dtype, 0) + sys.modules["torch"].Size(result.shape).numel()
        for earlier, _ in node.next_functions:
            if earlier not in seen and len(nodes) < _MOST_NODES:
                seen.add(earlier)
                nodes.append(earlier)
    return results
