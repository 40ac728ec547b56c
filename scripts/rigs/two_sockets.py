#!/usr/bin/env python3
"""Proves `cpulaunch --ddp socket` on a real kernel with two sockets, emulated by qemu.

    python scripts/rigs/two_sockets.py

The guest has 2 sockets x 2 cores x 2 threads and 2 NUMA nodes. It runs this checkout with this Python,
both mounted read-only, and has no network. This proves placement, not speed.
Needs Debian's qemu-system-x86, linux-image-amd64, busybox-static, numactl and libgomp1, and no root.
"""

from __future__ import annotations

import argparse
import ctypes.util
import json
import lzma
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
GUEST = Path(__file__).resolve().with_name("two_sockets_guest.py")
SOCKETS = ({0, 1, 2, 3}, {4, 5, 6, 7})  # CPUs 0 and 1 are one core, and so on
NOT_INSTALLED = 77
INIT = """#!/busybox sh
/busybox mkdir -p /proc /sys /dev /tmp
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sys /sys
/busybox mount -t devtmpfs dev /dev
/busybox mkdir /dev/shm
/busybox ip link set lo up
for module in /modules/*; do /busybox insmod $module; done
{mounts}
for name in bin sbin lib lib64; do /busybox ln -s usr/$name /$name; done
export PATH=/usr/bin HOME=/tmp PYTHONPATH={checkout} PYTHONDONTWRITEBYTECODE=1
cd /tmp && {command} > /dev/ttyS1
/busybox poweroff -f
"""


def find_kernel() -> Path | None:
    """The newest readable kernel that has the 9p file system, which cloud kernels lack."""
    kernels = sorted(Path("/boot").glob("vmlinuz-*"), key=lambda path: path.stat().st_mtime, reverse=True)
    usable = (path for path in kernels if path.stat().st_mode & 4 and any(modules_of(path).glob("kernel/fs/9p")))
    return next(usable, None)


def modules_of(kernel: Path) -> Path:
    return Path("/lib/modules", kernel.name[len("vmlinuz-") :])


def missing() -> list[str]:
    programs = {"qemu-system-x86_64": "qemu-system-x86", "busybox": "busybox-static", "numactl": "numactl"}
    packages = [package for program, package in programs.items() if not shutil.which(program)]
    packages += [] if ctypes.util.find_library("gomp") else ["libgomp1"]
    return packages + ([] if find_kernel() and platform.machine() == "x86_64" else ["linux-image-amd64"])


def modules_in_load_order(folder: Path) -> list[Path]:
    needs = dict(line.split(":") for line in (folder / "modules.dep").read_text().splitlines())
    order: list[str] = []
    for wanted in "virtio_pci", "9pnet_virtio", "9p":
        for path in (path for path in needs if Path(path).name.partition(".")[0] == wanted):
            order += [*reversed(needs[path].split()), path]
    return [folder / path for path in dict.fromkeys(order)]


def shared_folders() -> list[Path]:
    wanted = {Path("/usr"), Path(sys.prefix), Path(sys.base_prefix), CHECKOUT}
    return sorted(folder for folder in wanted if not wanted & set(folder.parents))


def build_initramfs(scratch: Path, kernel: Path, command: list[str]) -> Path:
    root = scratch / "root"
    (root / "modules").mkdir(parents=True)
    shutil.copy(str(shutil.which("busybox")), root / "busybox")
    for index, module in enumerate(modules_in_load_order(modules_of(kernel))):
        data = module.read_bytes()
        (root / "modules" / f"{index:02}.ko").write_bytes(lzma.decompress(data) if module.suffix == ".xz" else data)
    options = "trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000"
    mounts = [
        f"/busybox mkdir -p {folder}; /busybox mount -t 9p -o {options} share{index} {folder}"
        for index, folder in enumerate(shlex.quote(str(folder)) for folder in shared_folders())
    ]
    init = INIT.format(mounts="\n".join(mounts), checkout=shlex.quote(str(CHECKOUT)), command=shlex.join(command))
    (root / "init").write_text(init)
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    cpio = ["busybox", "cpio", "-o", "-H", "newc"]
    archive = subprocess.run(cpio, input=names.encode(), cwd=root, capture_output=True, check=True).stdout
    (scratch / "initramfs").write_bytes(archive)
    return scratch / "initramfs"


def boot(scratch: Path, kernel: Path, initramfs: Path, timeout: float) -> None:
    # Without a vendor the guest shows no hyperthread siblings.
    command = ["qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "max,vendor=GenuineIntel"]
    command += ["-machine", "q35", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
    command += ["-m", "3G", "-smp", "8,sockets=2,cores=2,threads=2"]
    for node, cpus in enumerate(SOCKETS):
        command += ["-object", f"memory-backend-ram,id=m{node},size=1536M"]
        command += ["-numa", f"node,nodeid={node},cpus={min(cpus)}-{max(cpus)},memdev=m{node}"]
    for index, folder in enumerate(shared_folders()):
        path = str(folder).replace(",", ",,")
        share = f"local,path={path},mount_tag=share{index},security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", share]
    command += ["-serial", "file:console", "-serial", "file:results", "-kernel", str(kernel)]
    # Automatic balancing would move pages home, and hide a launch that had misplaced them.
    arguments = "console=ttyS0 quiet panic=-1 mitigations=off numa_balancing=disable no_timer_check"
    command += ["-initrd", str(initramfs), "-append", arguments]
    subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, timeout=timeout, check=True)


def faults(rank: dict) -> list[str]:
    """How one rank's report differs from a rank that has its socket to itself."""
    own = rank["rank"]
    checks = {
        "a thread may leave the socket": all(set(mask) <= SOCKETS[own] for mask in rank["masks"]),
        "a subprocess does not get the whole socket": set(rank["child_mask"]) == SOCKETS[own],
        "not one thread per core": rank["threads"] == 2,
        "its data is on the other node": set(rank["data_pages"]) == {str(own)},
        "its heap is on the other node": share_on(own, rank["private_pages"]) >= 0.9,
        "it has no memory policy": rank["policy"] != "default",
        "WORLD_SIZE is not 2": rank["world"] == 2,
    }
    return [fault for fault, holds in checks.items() if not holds]


def share_on(node: int, pages: dict[str, int]) -> float:
    return pages.get(str(node), 0) / sum(pages.values())


def judge(runs: dict[str, dict]) -> bool:
    passed = True
    for name, run in runs.items():
        problems = [] if run["status"] == 0 else [f"exit status {run['status']}"]
        if [rank["rank"] for rank in run["ranks"]] != [0, 1]:
            problems.append("not two ranks")
        if name != "control" and run["through_numactl"] != (2 if name == "with numactl" else 0):
            problems.append("bound in the other way")
        for rank in run["ranks"]:
            cpus = sorted({cpu for mask in rank["masks"] for cpu in mask})
            local = share_on(rank["rank"], rank["private_pages"])
            print(f"     {name}, rank {rank['rank']}: CPUs {cpus}, policy {rank['policy']}, {local:.0%} local")
            problems += [f"rank {rank['rank']}: {fault}" for fault in faults(rank)]
        if name == "control":
            # Plain python must fail the same checks, or they prove nothing.
            holds = all(any(word in problem for problem in problems) for word in ("leave", "data", "policy"))
            print("ok  " if holds else "FAIL", "control: the checks refuse ranks that plain python started")
        else:
            holds = not problems
            print("ok  " if holds else "FAIL", name, "; ".join(problems))
        passed &= holds
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--timeout", type=float, default=600, help="seconds that the guest may take")
    args = parser.parse_args()
    kernel = find_kernel()
    if missing() or kernel is None:
        print("install first: apt-get install", *missing(), file=sys.stderr)
        return NOT_INSTALLED
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        try:
            boot(scratch, kernel, build_initramfs(scratch, kernel, [sys.executable, str(GUEST)]), args.timeout)
            passed = judge(json.loads((scratch / "results").read_text()))
        except (subprocess.SubprocessError, ValueError) as error:
            print(f"FAIL the guest gave no results ({type(error).__name__})")
            passed = False
        if not passed and (scratch / "console").exists():
            print((scratch / "console").read_text(errors="replace")[-4000:])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
