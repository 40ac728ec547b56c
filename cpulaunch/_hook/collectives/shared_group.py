"""All-reduce among the ranks of one process group, through a file in /dev/shm that has no name.

A tensor passes through it in chunks that fit a cache. Each rank sums one slice of a chunk and all copy the sums,
so all get the same bits. Each of a pair adds the other's chunk instead, which moves no more data and saves a barrier.
It then writes its next chunk where it has just read, since its own cache holds those lines.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

import torch

from ..core import torch_internals as internals
from ..core.notices import notices
from . import barrier

FOLDER = "/dev/shm"
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MIN_CHUNK_BYTES, _CHUNK_BYTES_PER_THREAD, _MAX_CHUNK_BYTES = 512 << 10, 1 << 20, 8 << 20
_SHARE_OF_FREE_SPACE = 8  # DataLoader workers die when /dev/shm fills
_SLICE_ALIGNMENT = 64  # elements
_MAX_LAYOUTS = 256
# The file starts with 64-bit numbers: these, each rank's calls to gloo, and the signatures of its last two calls.
_GLOO_ONLY, _FAILED_CALL, _PER_RANK = range(3)


class Unavailable(Exception):
    """Why the group stays with gloo."""


class _OutOfStep(Exception):
    """Some rank makes this call through gloo."""


class _Layout(NamedTuple):
    """Where a chunk of one type and length lies in the file."""

    outgoing: Any  # what this rank writes for the others
    addends: Any  # of this rank's slice; in a pair, the other rank's chunk
    own_sums: Any
    sums: Any


def _rows(size: int) -> int:
    """A chunk for each rank and one for the sums. A pair needs none for the sums."""
    return 2 if size == 2 else size + 1


def _header_bytes(size: int) -> int:
    return -(-(_numbers_bytes(size) + barrier.bytes_needed(size)) // mmap.PAGESIZE) * mmap.PAGESIZE


def _numbers_bytes(size: int) -> int:
    return -(-8 * (_PER_RANK + 3 * size) // 128) * 128


def _host() -> int:
    """The same for processes that can open each other's files by process id."""
    with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        return zlib.crc32(boot.read()) << 31 ^ os.stat("/proc/self/ns/pid").st_ino


def _chunk_bytes(size: int, held_bytes: int) -> int:
    space = os.statvfs(FOLDER)
    room = (space.f_bavail * space.f_frsize // _SHARE_OF_FREE_SPACE - held_bytes) // _rows(size)
    if room < _MIN_CHUNK_BYTES:
        needed = (_rows(size) * _MIN_CHUNK_BYTES + held_bytes) * _SHARE_OF_FREE_SPACE
        raise OSError(f"{FOLDER} has under {needed >> 20} MiB free; enlarge it, as with docker run --shm-size")
    wanted = min(torch.get_num_threads() * _CHUNK_BYTES_PER_THREAD, _MAX_CHUNK_BYTES)
    return int(min(wanted, room - room % _MIN_CHUNK_BYTES))


def connect(group: Any, held_bytes: int) -> SharedGroup:
    """Every rank of the group calls this, and all succeed or all raise Unavailable."""
    rank, size = group.rank(), group.size()
    file, offer, problem = None, [0, 0, 0, 0], "another rank could not open the shared memory"
    try:
        if rank == 0:
            chunk_bytes = _chunk_bytes(size, held_bytes)
            file = tempfile.TemporaryFile(dir=FOLDER, buffering=0)  # noqa: SIM115
            file.truncate(_header_bytes(size) + _rows(size) * chunk_bytes)
            offer = [_host(), os.getpid(), file.fileno(), chunk_bytes]
    except OSError as error:
        problem = str(error)
    host, pid, descriptor, chunk_bytes = _sum_by_gloo(group, offer)
    shared, elsewhere = None, False
    try:
        elsewhere = bool(host) and host != _host()
        if host and not elsewhere:
            file = file or open(f"/proc/{pid}/fd/{descriptor}", "r+b", buffering=0)  # noqa: SIM115
            shared = SharedGroup(file, rank, size, chunk_bytes, partial(_timeout, weakref.ref(group)))
    except OSError as error:
        problem = str(error)
    ready, apart = _sum_by_gloo(group, [shared is not None, elsewhere])
    if shared is None or ready < size:
        raise Unavailable("the ranks are on several nodes, or in several containers" if apart else problem)
    return shared


def _timeout(group: Callable[[], Any]) -> float:
    return internals.timeout_seconds(group())


def _sum_by_gloo(group: Any, numbers: list[Any]) -> Any:
    tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    group.allreduce([tensor]).wait()
    return tensor.tolist()


class SharedGroup:
    def __init__(self, file: IO[bytes], rank: int, size: int, chunk_bytes: int, timeout: Callable[[], float]) -> None:
        self.rank, self.size, self.bytes = rank, size, _rows(size) * chunk_bytes
        self._file, self._chunk_bytes, self._timeout = file, chunk_bytes, timeout
        weakref.finalize(self, file.close).atexit = False  # the script's exit handlers may still reduce
        header = _header_bytes(size)
        # Touching a page that /dev/shm cannot supply is a bus error. Each rank takes its part, on its own NUMA node.
        os.posix_fallocate(file.fileno(), 0, header)
        for row in range(rank, _rows(size), size):
            os.posix_fallocate(file.fileno(), header + row * chunk_bytes, chunk_bytes)
        self._memory = mmap.mmap(file.fileno(), 0)
        # The kernel drops this lock when the process ends, and a forked worker does not inherit it.
        fcntl.lockf(file, fcntl.LOCK_EX, 1, rank)
        self._numbers = memoryview(self._memory)[: _numbers_bytes(size)].cast("q")
        self._gloo_calls, *self._signatures = (self._numbers[_PER_RANK + row * size :][:size] for row in range(3))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._barrier = barrier.Barrier(address + _numbers_bytes(size), rank, size)
        self._layouts: dict[tuple[Any, int, int], _Layout] = {}
        self._busy = threading.Lock()
        self.calls = self._chunks = 0
        self._agreed = False  # whether all ranks are known to be in the present call

    def all_reduce(self, tensor: Any, scale: float = 1.0) -> bool:
        """Makes a contiguous tensor the sum of `scale` times each rank's. If False, the caller must use gloo."""
        numbers = self._numbers
        if numbers[_GLOO_ONLY] or 0 < numbers[_FAILED_CALL] <= self.calls:
            return False
        if not self._busy.acquire(blocking=False):  # by another thread, or below a signal handler
            self.count_gloo_call()
            return False
        try:
            self.calls += 1
            self._agreed = False
            flat = tensor.data.view(-1)  # like gloo, this leaves the version that autograd checks
            length, step = flat.numel(), self._chunk_bytes // flat.element_size()
            signature = hash((length, DTYPES.index(flat.dtype), self._gloo_calls[self.rank]))
            self._signatures[self.calls % 2][self.rank] = signature  # a slower rank may not have read the last one
            for chunk in flat.split(step) if length > step else (flat,):
                self._reduce_chunk(chunk, scale)
            return True
        except _OutOfStep:
            numbers[_GLOO_ONLY] = 1
            notices.tell("--shm-allreduce: the ranks call all_reduce in different ways, so gloo takes over")
            return False
        except BaseException:
            numbers[_FAILED_CALL] = numbers[_FAILED_CALL] or self.calls
            raise
        finally:
            self._busy.release()

    def count_gloo_call(self) -> None:
        """For a call that another rank might make through shared memory, and wait in vain for this one."""
        self._gloo_calls[self.rank] += 1

    def _reduce_chunk(self, chunk: Any, scale: float) -> None:
        pair = self.size == 2
        self._chunks += 1
        key = (chunk.dtype, chunk.numel(), (self.rank + self._chunks) % 2 if pair else self.rank)
        layout = self._layouts.get(key) or self._new_layout(*key)
        if scale == 1:
            layout.outgoing.copy_(chunk)
        else:
            torch.mul(chunk, scale, out=layout.outgoing)  # before the sum, which might overflow in float16
        self._barrier.wait(self._check)
        if not self._agreed:
            if len(set(self._signatures[self.calls % 2])) > 1:
                raise _OutOfStep
            self._agreed = True
        if pair:
            # Not add's `alpha`, which may skip a rounding that the other rank has made.
            (chunk if scale == 1 else chunk.mul_(scale)).add_(layout.addends)
        else:
            torch.sum(layout.addends, 0, out=layout.own_sums)
            self._barrier.wait(self._check)
            chunk.copy_(layout.sums)

    def _new_layout(self, dtype: Any, length: int, own_row: int) -> _Layout:
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        width = -(-length // (self.size * _SLICE_ALIGNMENT)) * _SLICE_ALIGNMENT
        own = slice(self.rank * width, (self.rank + 1) * width)
        with torch.inference_mode(False):  # these views outlive the script's mode
            rows = torch.frombuffer(self._memory, dtype=dtype, offset=_header_bytes(self.size))
            rows = rows.view(_rows(self.size), -1)[:, :length]
            addends = rows[1 - own_row] if self.size == 2 else rows[:-1, own]
            layout = _Layout(rows[own_row], addends, rows[-1, own], rows[-1])
        self._layouts[dtype, length, own_row] = layout
        return layout

    def _check(self, awaited: int, seconds: float) -> Exception | None:
        """Worded like gloo's errors, by which the launcher tells a rank that failed from those that lost it."""
        failed = self._numbers[_FAILED_CALL]
        out_of_step = self._numbers[_GLOO_ONLY] or max(self._gloo_calls) > self._gloo_calls[self.rank]
        if not self._agreed and (out_of_step or 0 < failed < self.calls):
            return _OutOfStep()
        if failed:
            return RuntimeError("Connection closed by peer: a rank failed during an all-reduce in shared memory")
        if self._has_ended(awaited):
            return RuntimeError(f"Connection closed by peer: rank {awaited} of the group ended before an all-reduce")
        if seconds >= self._timeout():
            return RuntimeError(f"Timed out waiting {seconds:.0f} s for the other ranks' all-reduce in shared memory")
        return None

    def _has_ended(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return False
        return True
