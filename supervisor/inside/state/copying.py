"""Copying tensors into a slot. From a GPU, most of that overlaps with the next step."""

from __future__ import annotations

import ctypes
import sys

from ..compat.torch.state import changes_of
from .arrays import Array

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Sequence
    from typing import Any


class GpuCopy:
    """Copies that have been queued. Those on a side stream read tensors that only an optimizer's step may change."""

    def __init__(self) -> None:
        self.events: list[Any] = []
        #: Kept alive until the copy has ended, each with torch's count of its changes in place.
        self.sources: list[tuple[Any, int]] = []

    def finish(self) -> bool:
        """Waits for it. Returns False if something else has changed one of those tensors, perhaps in the middle."""
        for event in self.events:
            event.synchronize()
        return all(changes_of(tensor) == changes for tensor, changes in self.sources)


class Copier:
    """It names the device for every call. In a script that sets none, CUDA would take memory on the first GPU."""

    def __init__(self) -> None:
        self._streams: dict[object, Any] = {}
        #: By the id of its owner: a slot's memory, which must stay mapped while it is pinned, and the device.
        self._pinned: dict[int, tuple[memoryview, object]] = {}
        self._can_pin = True

    def copy(self, found: Sequence[Array], targets: Sequence[Any], overlapping: Collection[int]) -> GpuCopy | None:
        """`overlapping` has the addresses of the tensors that stay as they are until an optimizer's next step."""
        on_gpus: dict[Any, list[tuple[Any, Any]]] = {}
        for array, target in zip(found, targets):
            source = array.source
            if type(source) is bytes:
                target[:] = source
            elif source.is_cuda:
                on_gpus.setdefault(source.device, []).append((source, target))
            else:
                target.copy_(source)
        queued = GpuCopy()
        for device, pairs in on_gpus.items():
            with sys.modules["torch"].cuda.device(device):
                self._queue(device, pairs, overlapping, queued)
        return queued if on_gpus else None

    def _queue(self, device: Any, pairs: list[tuple[Any, Any]], overlapping: Collection[int], queued: GpuCopy) -> None:
        cuda = sys.modules["torch"].cuda
        if device not in self._streams:
            self._streams[device] = cuda.Stream(device)
        current, side = cuda.current_stream(device), self._streams[device]
        # The next forward pass changes buffers, so they are copied in the script's own stream.
        for source, target in pairs:
            if source.data_ptr() not in overlapping:
                target.copy_(source, non_blocking=True)
        side.wait_stream(current)
        with cuda.stream(side):
            for source, target in pairs:
                if source.data_ptr() in overlapping:
                    target.copy_(source, non_blocking=True)
                    queued.sources.append((source, changes_of(source)))
        queued.events.append(side.record_event())

    def pin(self, owner: object, memory: memoryview, found: Sequence[Array]) -> None:
        """A copy to memory that cannot be pinned still works. It is slower, and blocks."""
        if id(owner) in self._pinned or not self._can_pin:
            return
        if device := next((each.source.device for each in found if getattr(each.source, "is_cuda", False)), None):
            cuda = sys.modules["torch"].cuda
            with cuda.device(device):
                self._can_pin = not int(cuda.cudart().cudaHostRegister(_address(memory), len(memory), 0))
                if self._can_pin:
                    self._pinned[id(owner)] = memory, device
                else:
                    _clear_last_error()

    def unpin(self, owner: object) -> None:
        if id(owner) in self._pinned:
            (memory, device), cuda = self._pinned.pop(id(owner)), sys.modules["torch"].cuda
            with cuda.device(device):
                cuda.cudart().cudaHostUnregister(_address(memory))


def _clear_last_error() -> None:
    """CUDA remembers the error, and torch would raise it after the script's next kernel."""
    try:
        sys.modules["torch"].ones(1, device="cuda").add_(1)
    except RuntimeError:
        return


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
