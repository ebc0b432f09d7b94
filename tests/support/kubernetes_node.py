"""A whole Kubernetes cluster of one node: the kubelet, containerd, kube-proxy and CoreDNS.

It runs as an ordinary user, in namespaces and a cgroup of its own, with no route out.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from support.kubernetes import api_server
from support.network import Namespace, need_namespaces
from support.programs import find_program, lacking
from support.waiting import wait_for

ADDRESS = "10.77.0.1"
_FIRST_ID = 1_000_000
_PROGRAMS = "kubelet", "kube-proxy", "kube-scheduler", "kube-controller-manager", "coredns"
_VOLUMES = 12
_ENTER = """
for cgroup in $CGROUPS; do echo $$ > "$cgroup/cgroup.procs"; done
umount --recursive /sys/fs/cgroup
exec nsenter --user="$USERS" unshare --net --mount --pid --cgroup --uts --ipc \
    --fork --kill-child --mount-proc bash node.sh
"""


class KubernetesNode(ExitStack):
    def __init__(self):
        super().__init__()
        need_namespaces()
        with ExitStack() as stack:
            # Not under pytest's folder, which only root may enter.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")))
            self._init = self._start(stack)
            self.push(stack.pop_all())

    def ctr(self, *words, stdin=None):
        line = [find_program("nsenter"), f"--target={self._init}", "--all", "ctr", "-n=k8s.io"]
        result = subprocess.run([*line, *words], stdin=stdin, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def load_image(self, archive):
        with archive.open("rb") as file:
            self.ctr("images", "import", "-", stdin=file)

    def _start(self, stack):
        os.chown(self.folder, _FIRST_ID, _FIRST_ID)
        for program in _PROGRAMS:
            shutil.copy(find_program(program), self.folder)
        shutil.copy(Path(__file__).with_suffix(".sh"), self.folder / "node.sh")
        cgroups = _new_cgroups(stack)
        variables = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "USERS": _new_users(stack),
            "CGROUPS": " ".join(map(str, cgroups.values())),
            "HIERARCHIES": " ".join(cgroups).replace("name=", "none,name="),
        }
        node = subprocess.Popen(
            ["unshare", "--mount", "bash", "-ec", _ENTER],
            cwd=self.folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        stack.enter_context(node)
        assert node.stdout.readline(), "the node's namespaces couldn't be set up"
        [init] = psutil.Process(node.pid).children()
        self.network = stack.enter_context(closing(Namespace(init.pid)))
        self.kubectl = stack.enter_context(api_server(self.folder, self.network.command()))
        node.stdin.write(b"\n")
        self.kubectl.wait_for("wait", "node/node", "--for=condition=Ready", "--timeout=1s")
        self._add_volumes()
        return init.pid

    def _add_volumes(self):
        default = {"storageclass.kubernetes.io/is-default-class": "true"}
        items = [
            {
                "apiVersion": "storage.k8s.io/v1",
                "kind": "StorageClass",
                "metadata": {"name": "local", "annotations": default},
                "provisioner": "kubernetes.io/no-provisioner",
            }
        ]
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
        for number in range(_VOLUMES):
            folder = self.folder / f"volume-{number}"
            folder.mkdir()
            os.chown(folder, _FIRST_ID, _FIRST_ID)
            spec = {
                "storageClassName": "local",
                "capacity": {"storage": "20Gi"},
                "accessModes": ["ReadWriteOnce"],
                "local": {"path": str(folder)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            }
            kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
            items.append(kind | {"metadata": {"name": folder.name}, "spec": spec})
        self.kubectl("apply", "-f-", manifest={"apiVersion": "v1", "kind": "List", "items": items})


def _new_users(stack):
    """The path of a user namespace whose root is nobody here, and so can set no kernel tunable."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = subprocess.Popen(["unshare", "--user", "sh", "-c", "echo; cat"], **pipes)
    stack.enter_context(holder).stdout.readline()
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {_FIRST_ID} 65536")
    return f"/proc/{holder.pid}/ns/user"


def _new_cgroups(stack):
    """One below this process's own in each hierarchy, so that its limits hold. By controllers."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" not in own:
        lacking("the node needs the hierarchies of cgroup v1")
    cgroups = {}
    for controllers in filter(None, own):
        top = Path("/sys/fs/cgroup", controllers.removeprefix("name="))
        parent = top / own[controllers].lstrip("/")
        cgroups[controllers] = cgroup = parent / f"affix-node-{os.getpid()}"
        cgroup.mkdir()
        stack.callback(_remove_cgroup, cgroup)
        for name in ("cpuset.cpus", "cpuset.mems") * (controllers == "cpuset"):
            (cgroup / name).write_text((parent / name).read_text())
        for each in (cgroup, *cgroup.iterdir()):
            os.chown(each, _FIRST_ID, _FIRST_ID)
    return cgroups


def _remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        wait_for(lambda folder=folder: not Path(folder, "cgroup.procs").read_text())
        os.rmdir(folder)
