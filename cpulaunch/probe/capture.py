"""Records the files that the probes read, and replays such a record."""

from __future__ import annotations

import io
import json
import os
import tarfile

from cpulaunch import __version__
from cpulaunch.errors import UserError, shown
from cpulaunch.probe.hardware import read_grant
from cpulaunch.probe.root import Root
from cpulaunch.probe.topology import online_cpus, read_machine

FORMAT = 1
_MANIFEST = "/cpulaunch-capture.json"
_MAX_FILES, _MAX_BYTES = 500_000, 256 << 20


def open_root(sysroot: str | None) -> Root:
    """A capture, a folder that holds sys/ and proc/, or with None this machine."""
    if sysroot is None:
        return Root()
    root = ArchiveRoot(sysroot) if os.path.isfile(sysroot) else Root(os.path.abspath(sysroot))
    if not online_cpus(root):
        raise UserError(
            f"--sysroot: {shown(sysroot, 200)} has no CPUs in sys/devices/system/cpu; "
            "give a capture, or the folder that holds sys/ and proc/"
        )
    return root


def _private_parts_removed(path: str, text: str) -> str:
    """A capture goes into bug reports, so it keeps only the lines that matter of these files."""
    marks = {
        "mountinfo": (" - cgroup", " - cpuset"),
        "mounts": (" cgroup", " cpuset"),
        "status": ("_allowed",),
    }
    wanted = marks.get(os.path.basename(path))
    if path.endswith("numa_maps"):
        return " ".join(text.split()[:2])
    return "\n".join(line for line in text.splitlines() if not wanted or any(mark in line for mark in wanted))


class _Recorder(Root):
    def __init__(self, source: Root) -> None:
        super().__init__()
        self._source = source
        self.files: dict[str, str] = {}

    def text(self, path: str, limit: int = _MAX_BYTES) -> str | None:
        text = self._source.text(path, limit)
        if text is not None:
            self.files[path] = _private_parts_removed(path, text)
        return text

    def names(self, path: str) -> list[str]:
        return self._source.names(path)


def write_capture(source: Root, path: str) -> None:
    """A gzipped tar with one folder, which `--sysroot` reads packed or unpacked."""
    recorder = _Recorder(source)
    read_grant(recorder, read_machine(recorder, online_cpus(recorder)))
    recorder.text("/sys/kernel/mm/transparent_hugepage/enabled")
    recorder.files["/sys/devices/system/cpu/online"] = ",".join(map(str, sorted(online_cpus(source))))
    recorder.files[_MANIFEST] = json.dumps({"format": FORMAT, "cpulaunch": __version__})
    try:
        with open(path, "xb") as file, tarfile.open(fileobj=file, mode="w:gz") as archive:
            for name, text in sorted(recorder.files.items()):
                data = (text + "\n").encode()
                entry = tarfile.TarInfo("machine" + name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    except OSError as error:
        raise UserError(f"cannot write the capture {shown(path, 200)}: {error.strerror}; choose another path") from None


class ArchiveRoot(Root):
    """A tar of a machine's /sys and /proc, read in memory."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._files: dict[str, str] = {}
        self._folders: dict[str, set[str]] = {}
        try:
            self._load(path)
            version = json.loads(self._files.get(_MANIFEST, "{}")).get("format", FORMAT)
        except (OSError, tarfile.TarError, EOFError, ValueError, AttributeError):
            raise UserError(f"{shown(path, 200)} is not a capture; make one with `cpulaunch topo --capture`") from None
        if version != FORMAT:
            raise UserError(f"{shown(path, 200)} has capture format {version}, not {FORMAT}; upgrade cpulaunch")

    def _load(self, path: str) -> None:
        size = 0
        with tarfile.open(path) as archive:
            for count, entry in enumerate(archive):
                size += entry.size
                if count > _MAX_FILES or size > _MAX_BYTES:
                    raise UserError(f"{shown(path, 200)} unpacks to over 256 MiB or 500,000 files; it is no capture")
                parts = [part for part in entry.name.split("/") if part not in ("", ".")]
                parts = parts if parts[:1] in (["sys"], ["proc"]) else parts[1:]
                for depth, part in enumerate(parts):
                    self._folders.setdefault("/" + "/".join(parts[:depth]), set()).add(part)
                if entry.isfile() and (file := archive.extractfile(entry)):
                    self._files["/" + "/".join(parts)] = file.read().decode(errors="replace").strip("\0 \t\r\n")

    def text(self, path: str, limit: int = _MAX_BYTES) -> str | None:
        return self._files.get(path)

    def names(self, path: str) -> list[str]:
        return sorted(self._folders.get(path, ()))
