"""Finds a temp dir that multiprocessing can use."""

from __future__ import annotations

import os
from collections.abc import Mapping

from cpulaunch.probe.mounts import mount_of, read_mounts
from cpulaunch.probe.root import Root

_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "cifs", "smb", "ceph", "panfs", "afs", "wekafs", "fuse.")
# A socket's path has 108 bytes, and multiprocessing adds /pymp-XXXXXXXX/listener-XXXXXXXX.
_LONGEST = 108 - 33
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS")


def temp_dirs(root: Root, environ: Mapping[str, str]) -> tuple[str | None, str | None]:
    """The temp dir if it is unfit (on the network, or too long), and then a fit one if there is any."""
    mounts = read_mounts(root)

    def writable(folder: str) -> bool:
        return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)

    def fit(folder: str) -> bool:
        mount = mount_of(os.path.realpath(folder), mounts)
        on_network = mount and mount.kind.startswith(_NETWORK) and mount.kind != "fuse.fuse-overlayfs"
        return not on_network and len(os.fsencode(os.path.abspath(folder))) <= _LONGEST

    named = [environ.get(name, "") for name in ("TMPDIR", "TEMP", "TMP")]
    current = next(filter(writable, [*named, "/tmp"]), None)
    if current is None or fit(current):
        return None, None
    others = [*(environ.get(name, "") for name in _SCRATCH_VARIABLES), "/tmp", "/var/tmp", "/dev/shm"]
    return current, next((folder for folder in others if writable(folder) and fit(folder)), None)
