"""Network namespaces as machines, on a bridge with no route out.

The namespaces have no names: each lasts as long as a process of ours that holds it.
"""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import BIN

_NEW_NETWORK = 0x40000000
ADDRESSES = {"notebook": "192.0.2.1", "alpha": "192.0.2.10", "beta": "192.0.2.11"}


def unavailable(reason):
    """CI installs everything, so there a missing tool is a failure."""
    strict = os.environ.get("CI") == "true" or "NBDIST_TESTS_HAVE_ALL_TOOLS" in os.environ
    (pytest.fail if strict else pytest.skip)(reason)


def require(*tools):
    for tool in tools:
        if shutil.which(tool) is None:
            unavailable(f"{tool} is not installed")


class Host:
    def __init__(self, name, folder):
        self.name, self.address = name, ADDRESSES[name]
        # As on Debian, a machine's own name leads to loopback.
        known = {**ADDRESSES, name: "127.0.1.1", "localhost": "127.0.0.1"}
        names = folder / f"{name}.hosts"
        names.write_text("".join(f"{number} {host}\n" for host, number in known.items()))
        resolver = folder / f"{name}.nsswitch"
        resolver.write_text("hosts: files\npasswd: files\ngroup: files\n")
        setup = (
            f"echo {name} > /proc/sys/kernel/hostname && ip link set lo up"
            f" && mount --bind {shlex.quote(str(names))} /etc/hosts"
            f" && mount --bind {shlex.quote(str(resolver))} /etc/nsswitch.conf"
            " && echo ready && exec cat"
        )
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", setup],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (said := self._holder.stdout.readline().strip()) != "ready":
            unavailable(f"namespaces cannot be made here: {said}")
        self.pid = self._holder.pid
        self._network = _network_of(self.pid)
        assert self._network != _network_of(os.getpid())

    def command(self, *words):
        enter = ["nsenter", "--target", str(self.pid), "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={Path.cwd()}", *map(str, words)]

    def run(self, *words, **options):
        options = {"check": True, "capture_output": True, "text": True, **options}
        return subprocess.run(self.command(*words), **options)

    def start(self, line, **variables):
        """Run a line as a user would in a shell there."""
        env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **variables}
        return subprocess.Popen(
            self.command("sh", "-c", f"exec env {line}"),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def processes(self):
        """All that run on this machine. Only we can have started them."""
        pids = {pid for pid in psutil.pids() if _network_of(pid) == self._network}
        return pids - {self.pid, os.getpid()}

    def end_processes(self, spare=()):
        for pid in self.processes() - set(spare):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def entered(self):
        """This thread, and the threads and processes that it starts, use this machine's network."""
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self.pid}/ns/net") as ours:  # noqa: PTH123
            _enter(ours)
            try:
                yield
            finally:
                _enter(own)

    def close(self):
        self.end_processes()
        self._holder.communicate()


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "setns failed")


def _network_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").stat().st_ino
    return None


class Network:
    def __init__(self, folder):
        if os.geteuid() != 0:
            unavailable("network namespaces need root")
        require("ip", "unshare", "nsenter")
        self.notebook, self.alpha, self.beta = (Host(name, folder) for name in ADDRESSES)
        self.workers = (self.alpha, self.beta)
        self._ip(self.notebook, "link add switch type bridge", "link set switch up")
        self._ip(self.notebook, f"address add {self.notebook.address}/24 dev switch")
        for host in self.workers:
            cable = f"link add {host.name} type veth peer name eth0 netns {host.pid}"
            self._ip(self.notebook, cable, f"link set {host.name} master switch up")
            self._ip(host, f"address add {host.address}/24 dev eth0", "link set eth0 up")

    def _ip(self, host, *commands):
        host.run("ip", "-batch", "-", input="\n".join(commands))

    @contextlib.contextmanager
    def unplugged(self, host):
        """Its packets vanish, and nothing tells it so."""
        self._ip(self.notebook, f"link set {host.name} nomaster")
        try:
            yield
        finally:
            self._ip(self.notebook, f"link set {host.name} master switch")

    @contextlib.contextmanager
    def workers_apart(self):
        """Each still reaches the notebook."""
        ports = [f"link set {host.name} type bridge_slave isolated" for host in self.workers]
        self._ip(self.notebook, *(f"{port} on" for port in ports))
        try:
            yield
        finally:
            self._ip(self.notebook, *(f"{port} off" for port in ports))

    def close(self):
        for host in (*self.workers, self.notebook):
            host.close()
