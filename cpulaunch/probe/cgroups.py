"""The limits that cgroups, v1 or v2, put on a process."""

from __future__ import annotations

from cpulaunch.model import MemoryLimit
from cpulaunch.probe.root import Mount, Root, is_under, read_mounts

_UNLIMITED = 1 << 60  # v1 writes "no limit" as a number near 2**63


class Cgroups:
    def __init__(self, root: Root, pid: int | str = "self") -> None:
        self._root = root
        self._mounts = [mount for mount in read_mounts(root) if mount.kind in ("cgroup", "cgroup2", "cpuset")]
        self._paths: dict[str, str] = {}  # by controller; "" is v2
        for line in (root.text(f"/proc/{pid}/cgroup") or "").splitlines():
            if line.count(":") >= 2:
                _, controllers, path = line.split(":", 2)
                self._paths.update(dict.fromkeys(controllers.split(","), path))
        self._cpuset_path = root.text(f"/proc/{pid}/cpuset")

    def folders(self, controller: str) -> list[str]:
        """The process's folder for a controller, then each parent that is visible."""
        own = self._cpuset_path if controller == "cpuset" else None
        v1 = [mount for mount in self._mounts if controller in mount.options or mount.kind == controller]
        mounts = v1 or [mount for mount in self._mounts if mount.kind == "cgroup2"]
        path = self._paths.get(controller if v1 else "") or own
        if not mounts or not path:
            return []
        mount = next((mount for mount in mounts if is_under(path, mount.subtree)), mounts[-1])
        return _lineage(mount, path)

    def cpuset(self, resource: str) -> frozenset[int] | None:
        """The allowed `cpus` or `mems`."""
        names = (
            f"cpuset.{resource}.effective",
            f"cpuset.{resource}",
            f"cpuset.effective_{resource}",
            resource,
        )
        for folder in self.folders("cpuset"):
            for name in names:
                if ids := self._root.ids(f"{folder}/{name}"):
                    return ids
        return None

    def cpu_quota(self) -> tuple[float, str] | None:
        """The tightest CFS quota up the tree, in CPUs, and its folder."""
        quotas = []
        for folder in self.folders("cpu"):
            words = (self._root.text(f"{folder}/cpu.max") or "").split() or [
                self._root.text(f"{folder}/cpu.cfs_{name}_us") or "" for name in ("quota", "period")
            ]
            quota, period = [*words, "100000"][:2]
            if quota.isdecimal() and period.isdecimal() and int(quota) and int(period):
                quotas.append((int(quota) / int(period), folder))
        return min(quotas, default=None)

    def memory_limits(self) -> tuple[MemoryLimit, ...]:
        limits = []
        for folder in self.folders("memory"):
            names = ("memory.max", "memory.high", "memory.limit_in_bytes")
            values = [value for name in names if (value := self._root.number(f"{folder}/{name}"))]
            if values and min(values) < _UNLIMITED:
                limits.append(MemoryLimit(min(values), f"{folder}/memory.stat"))
        return tuple(sorted(limits))

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed for memory, in this cgroup if it counts them."""
        own = [f"{folder}/memory.{name}" for folder in self.folders("memory")[:1] for name in ("events", "oom_control")]
        for path in [*own, "/proc/vmstat"]:
            for line in (self._root.text(path) or "").splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return None


def _lineage(mount: Mount, path: str) -> list[str]:
    inside = path[len(mount.subtree.rstrip("/")) :] if is_under(path, mount.subtree) else ""
    parts = [part for part in inside.split("/") if part]
    if ".." in parts:  # outside this cgroup namespace
        parts = []
    return ["/".join([mount.point.rstrip("/"), *parts[:depth]]) for depth in range(len(parts), -1, -1)]
