"""Several hosts on this machine: each has its own network, hostname and /etc/hosts, and may run sshd.

They are set up as clusters often are. A host's own name resolves to loopback, and its first interface
leads nowhere, so only a launcher that looks for the way to the master forms a world here.
"""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

ADDRESSES = {"n1": "10.91.0.1", "n2": "10.91.0.2", "n3": "10.91.0.3"}
INTERFACE = "fabric"
SYSTEM_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def need(*programs):
    for program in programs:
        if not shutil.which(program, path=SYSTEM_PATH):
            pytest.skip(f"needs {program}")


def wait_for(condition, what, patience=120):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return value


class Hosts:
    def __init__(self, folder: Path):
        need("ip", "unshare", "nsenter")
        if os.geteuid() != 0 or subprocess.run(["unshare", "-num", "true"], capture_output=True).returncode:
            pytest.skip("needs root, to make network namespaces")
        self.folder = folder
        self.processes = []
        self.pids = {}

    def start(self):
        for name in ("switch", *ADDRESSES):
            command = ["unshare", "-num", "sh", "-c", "echo; exec cat"]  # ends when its input closes
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            holder.stdout.readline()
            self.processes.append(holder)
            self.pids[name] = holder.pid
        self.shell("switch", "ip link add hub type bridge; ip link set hub up")
        for number, name in enumerate(ADDRESSES):
            self._wire(name, f"10.92.{number}.1")

    def _wire(self, name, dead_end):
        names = {**ADDRESSES, name: "127.0.1.1", "localhost": "127.0.0.1"}
        table = self.folder / f"hosts-{name}"
        table.write_text("".join(f"{address} {host}\n" for host, address in names.items()))
        self.shell(
            name,
            f"""hostname {name}; mount --bind {table} /etc/hosts; ip link set lo up
            ip link add dead type veth peer name end; ip addr add {dead_end}/24 dev dead; ip link set dead up
            ip link add {INTERFACE} type veth peer name {name} netns {self.pids["switch"]}
            ip addr add {ADDRESSES[name]}/24 dev {INTERFACE}; ip link set {INTERFACE} up""",
        )
        self.shell("switch", f"ip link set {name} master hub up")

    def enter(self, name):
        """The words that run a command on this host."""
        return [shutil.which("nsenter"), "-t", str(self.pids[name]), "-n", "-u", "-m"]

    def shell(self, name, script):
        subprocess.run([*self.enter(name), "sh", "-ec", script], check=True, env={"PATH": SYSTEM_PATH})

    def plug(self, name, state):
        self.shell("switch", f"ip link set {name} {state}")

    def start_sshd(self):
        """Returns the ssh command that logs in to these hosts."""
        need("sshd", "ssh", "ssh-keygen")
        key, server, client = (self.folder / name for name in ("key", "sshd_config", "ssh_config"))
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        public = key.with_suffix(".pub")
        (self.folder / "known_hosts").write_text(f"* {public.read_text()}")
        server.write_text(
            f"HostKey {key}\nAuthorizedKeysFile {public}\nStrictModes no\nPasswordAuthentication no\n"
            f"UsePAM yes\nPidFile none\nSetEnv HOME={self.folder}\n"
        )
        client.write_text(
            f"IdentityFile {key}\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.folder}/known_hosts\n"
        )
        for name in ADDRESSES:
            log = self.folder / f"sshd-{name}.log"
            log.touch()
            script = f'mount -t tmpfs run /run; mkdir /run/sshd; exec "$(command -v sshd)" -D -f {server} -E {log}'
            command = [*self.enter(name), "unshare", "-m", "sh", "-ec", script]
            self.processes.append(subprocess.Popen(command, env={"PATH": SYSTEM_PATH}))
            wait_for(lambda log=log: "listening" in log.read_text(), log.read_text)
        return f"ssh -F {client}"

    def stop(self):
        for process in self.processes:
            process.kill()
            process.communicate()
