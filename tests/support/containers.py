"""A command on one of the tests' hosts, confined as the manifests confine a container."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from affix.cluster.launch.ray_local import kill_trees
from support.programs import ROOT, find_program

_SYSTEM = ("usr", "etc", "bin", "sbin", "lib", "lib64")
_PYTHON_HOOKS = Path(__file__).with_name("in_pods")


@dataclass(frozen=True)
class Image:
    root: Path
    environment: dict
    directory: str = "/"
    user: str = ""
    command: list = field(default_factory=list)
    borrowed: tuple = ()
    """Folders of this machine that it needs too."""


def built_image(folder):
    """What .ci/build-image left there."""
    config = json.loads((folder / "image.json").read_text())["OCIv1"]["config"]
    environment = dict(each.split("=", 1) for each in config["Env"])
    root = (folder / "root").resolve()
    return Image(root, environment, config["WorkingDir"], config["User"], config["Cmd"])


def this_machine():
    """Stands in for an image, with this checkout and the Dockerfile's last variables."""
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    variables = shlex.split(re.findall(r"^ENV (.*)", dockerfile, re.M)[-1])
    paths = list(filter(None, os.environ.get("PYTHONPATH", "").split(":")))
    environment = dict(each.split("=", 1) for each in variables) | {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": ":".join(paths),
    }
    pythons = {sys.base_prefix, sys.prefix, os.path.realpath(sys.prefix)}
    borrowed = [ROOT, *sorted(each for each in pythons if not Path(each).is_symlink()), *paths]
    return Image(Path("/"), environment, borrowed=tuple(borrowed))


def confined(host, image, user, environment, mounts, command):
    """The command line. `mounts` maps a path inside to a path outside, or to None for memory."""
    words = ["--die-with-parent", "--unshare-pid", "--unshare-ipc", "--cap-add", "ALL"]
    words += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
    for name in _SYSTEM:
        path = image.root / name
        kind = ["--symlink", path.readlink()] if path.is_symlink() else ["--ro-bind-try", path]
        words += [*kind, f"/{name}"]
    for inside, outside in sorted(mounts.items()):
        words += _folders_above(inside)
        words += ["--bind", outside, inside] if outside else ["--perms", "1777", "--tmpfs", inside]
    for path in image.borrowed:
        words += [*_folders_above(path), "--ro-bind", path, path]
    words += ["--ro-bind", _PYTHON_HOOKS, "/hooks", "--remount-ro", "/"]
    words += ["--chdir", image.directory, "--clearenv"]
    environment = image.environment | {"HOST_ADDRESS": host.address} | environment
    environment["PYTHONPATH"] = f"/hooks:{environment.get('PYTHONPATH', '')}".rstrip(":")
    for name, value in environment.items():
        words += ["--setenv", name, value]
    uid, gid = user.split(":")
    words += ["setpriv", "--reuid", uid, "--regid", gid, "--clear-groups", "--no-new-privs"]
    words += ["--inh-caps=-all", "--bounding-set=-all", *command]
    return host.command(find_program("bwrap"), *map(str, words))


def _folders_above(path):
    """Or only root could enter them."""
    return [word for parent in Path(path).parents[-2::-1] for word in ("--dir", parent)]


class Container:
    """Started again whenever it ends by itself."""

    def __init__(self, command, log):
        self.starts = 0
        self.log = log
        self._command = command
        self._process = None
        self._lock = threading.Lock()
        self._killed = threading.Event()
        # The kernel ends the container with the thread that started it.
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def kill(self):
        with self._lock:
            self._killed.set()
            if self._process and self._process.poll() is None:
                kill_trees([psutil.Process(self._process.pid)])
        self._thread.join()

    def stop(self):
        """With SIGTERM first, and time to act on it."""
        try:
            with self._lock:
                self._killed.set()
                self._main().terminate()
            self._thread.join(60)
        finally:
            self.kill()

    def execute(self, command):
        """Like `kubectl exec`."""
        main = self._main()
        user = [f"--setuid={main.uids().real}", f"--setgid={main.gids().real}"]
        inside = ["--mount", "--net", "--pid", "--ipc", "--root", "--wd", *user]
        line = [find_program("nsenter"), f"--target={main.pid}", *inside, *command]
        return subprocess.run(line, env=main.environ(), capture_output=True, text=True, timeout=180)

    def _main(self):
        [init] = psutil.Process(self._process.pid).children()
        return min(init.children(), key=psutil.Process.create_time)

    def _run(self):
        with self.log.open("a") as log:
            while True:
                with self._lock:
                    if self._killed.is_set():
                        return
                    self._process = subprocess.Popen(
                        self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                    )
                    self.starts += 1
                self._process.wait()
                self._killed.wait(1)
