"""What a forward pass can change, so that one that --bf16 or --compile made fail can be undone and run again."""

from __future__ import annotations

from typing import Any

import torch

from ..core.torch_internals import buffers_of, version

# Every call copies the buffers up to this size, such as batch norm's statistics.
SMALL_ELEMENTS = 1 << 16
# Such failures come in the first call as a rule, so that one copies parameters and inputs too, up to this.
FIRST_CALL_BYTES = 256 << 20


class Snapshot:
    def __init__(self, model: Any, inputs: list[Any], first_call: bool) -> None:
        self._random = torch.get_rng_state()
        self._containers: list[tuple[Any, Any]] = []
        self._buffers: list[tuple[Any, Any]] = []
        self._copies: list[tuple[Any, Any, Any]] = []
        self._watched: list[tuple[Any, int | None]] = []
        self._budget = FIRST_CALL_BYTES if first_call else 0
        modules = list(model.modules())
        for module in modules:
            attributes, buffers = vars(module), buffers_of(module)
            self._containers.append((attributes, attributes.copy()))
            if buffers:
                self._buffers.append((buffers, dict(buffers.items())))
                for buffer in buffers.values():
                    if buffer is not None:
                        self._keep(buffer, small=buffer.numel() <= SMALL_ELEMENTS)
        for tensor in inputs:
            self._keep(tensor, copyable=not tensor.requires_grad)
        if first_call:
            for parameter in model.parameters():
                self._keep(parameter)
            lists = (value for module in modules for value in vars(module).values() if type(value) is list)
            self._containers += [(value, value.copy()) for value in lists]

    def _keep(self, tensor: Any, small: bool = False, copyable: bool = True) -> None:
        if small or (self._budget and copyable and self._afford(tensor)):
            data = tensor.data
            self._copies.append((tensor, data, data.clone()))
        else:
            self._watched.append((tensor, version(tensor)))

    def _afford(self, tensor: Any) -> bool:
        size: int = tensor.numel() * tensor.element_size()
        if size > self._budget:
            return False
        self._budget -= size
        return True

    def restore(self) -> bool:
        """False, with nothing done, if the pass wrote to a tensor of which there is no copy."""
        if any(version(tensor) != before for tensor, before in self._watched):
            return False
        torch.set_rng_state(self._random)
        for container, before in self._containers + self._buffers:
            if isinstance(container, list):
                container[:] = before
            elif isinstance(container, dict):  # a ScriptModule's buffers are no dict
                container.clear()
                container.update(before)
        for tensor, data, copy in self._copies:
            # An expanded tensor cannot be written to, and so has not changed.
            if data.layout is torch.strided and not torch.equal(data, copy):
                with torch.inference_mode(data.is_inference()):
                    data.copy_(copy)
            if data.layout is torch.strided and tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        return True

    def widen_new_buffers(self) -> None:
        """An activation stored as a buffer would take bf16 to checkpoints."""
        for buffers, before in self._buffers:
            for name, buffer in buffers.items():
                if buffer is not None and buffer is not before.get(name) and buffer.dtype is torch.bfloat16:
                    buffers[name] = buffer.float()
