"""Hosts on a switch, all in network namespaces of their own. Nothing leads to this machine."""

import ctypes
import fcntl
import itertools
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.programs import find_program, lacking

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def need_namespaces():
    probe = [find_program("unshare"), "--net", "--mount", "--pid", "--fork", "true"]
    if os.geteuid() or subprocess.run(probe, capture_output=True).returncode:
        lacking("making network, mount and process namespaces needs root's privileges")


class Namespace:
    """It has no name, and ends with this process, however that ends."""

    def __init__(self, of_process=None):
        if of_process:
            self._file = os.open(f"/proc/{of_process}/ns/net", os.O_RDONLY)
        else:
            with ThreadPoolExecutor(1) as thread:
                self._file = thread.submit(_new_namespace).result()
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        self.ip("link set lo up")

    def close(self):
        os.close(self._file)

    def command(self, *words):
        return [find_program("nsenter"), f"--net={self.path}", *words]

    def ip(self, *commands):
        command = self.command(find_program("ip"), "-batch", "-")
        result = subprocess.run(command, input="\n".join(commands), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def threads(self, count=1):
        """Whatever they connect to, they do from here."""
        return ThreadPoolExecutor(count, initializer=_libc, initargs=("setns", self._file, 0))

    def call(self, function, *arguments):
        with self.threads() as thread:
            return thread.submit(function, *arguments).result()


class Host(Namespace):
    def __init__(self, switch, number):
        super().__init__()
        self.address = f"10.77.0.{number}"
        self._switch, self._port = switch, f"port{number}"
        switch.ip(
            f"link add {self._port} type veth peer name eth0 netns {self.path}",
            f"link set {self._port} master switch up",
        )
        self.ip(f"address add {self.address}/16 dev eth0", "link set eth0 up")

    def unplug(self):
        """Its packets vanish, and nobody is told."""
        self._switch.ip(f"link set {self._port} nomaster")

    def plug_in(self):
        self._switch.ip(f"link set {self._port} master switch")

    def attempts_to_leave(self):
        """How often something here has looked for a route to beyond the switch."""
        names, counts = self.call(Path("/proc/thread-self/net/snmp").read_text).splitlines()[:2]
        return int(dict(zip(names.split(), counts.split(), strict=True))["OutNoRoutes"])

    @contextmanager
    def delayed(self, seconds):
        """Holds back each frame, both ways. Not every kernel has netem, so this process does it."""
        with ExitStack() as stack:
            taps = [stack.enter_context(self._switch.call(_tap, name)) for name in ("near", "far")]
            stopped = threading.Event()
            line = threading.Thread(target=_delay_line, args=(*taps, seconds, stopped))
            line.start()
            stack.callback(line.join)
            stack.callback(stopped.set)
            self._switch.ip(
                "link add detour up type bridge",
                "link set near master detour up",
                "link set far master switch up",
                f"link set {self._port} master detour",
            )
            stack.callback(self._switch.ip, "link set far nomaster", "link delete detour")
            stack.callback(self.plug_in)
            yield


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self.hosts = []
        self._numbers = itertools.count(1)
        self._switch = Namespace()
        self.callback(self._switch.close)
        self._switch.ip("link add switch up type bridge")

    def add_host(self):
        host = Host(self._switch, next(self._numbers))
        self.callback(host.close)
        self.hosts.append(host)
        return host

    def move(self, address, source, destination):
        """A second address, which passes from host to host as a Service's does from pod to pod."""
        if source:
            source.ip(f"address delete {address}/32 dev eth0")
        destination.ip(f"address add {address}/32 dev eth0")
        if source:
            for host in self.hosts:
                host.ip(f"neighbour flush to {address}")


def _libc(function, *arguments):
    """Python has these itself only from 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _new_namespace():
    _libc("unshare", _CLONE_NEWNET)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _tap(name):
    tap = open("/dev/net/tun", "r+b", buffering=0)  # noqa: SIM115
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def _delay_line(near, far, seconds, stopped):
    frames = deque()
    while not stopped.is_set():
        wait = max(0, frames[0][0] - time.monotonic()) if frames else 0.1
        for tap in select.select([near, far], [], [], wait)[0]:
            frames.append(
                (time.monotonic() + seconds, far if tap is near else near, tap.read(2048))
            )
        while frames and frames[0][0] <= time.monotonic():
            _, tap, frame = frames.popleft()
            tap.write(frame)
