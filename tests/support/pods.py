"""Runs an overlay's pods, each on a host of its own, with their own commands and environment.

It stands in for the kubelet with users, volumes, Secrets, restarts and Services' names.
"""

import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field

import httpx

from support.containers import Container, confined, this_machine
from support.kubernetes import environment_of, expand, manifests, selects
from support.network import Host, Network


@dataclass
class Pod:
    name: str
    template: dict
    host: Host
    containers: list = field(default_factory=list)

    def passes(self, probe):
        """Call it from one of the network's hosts."""
        container = self.template["spec"]["containers"][0]
        ports = {each["name"]: each["containerPort"] for each in container["ports"]}
        path, port = (container[probe]["httpGet"][key] for key in ("path", "port"))
        url = f"http://{self.host.address}:{ports.get(port, port)}{path}"
        try:
            return httpx.get(url, timeout=10, trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False


class Pods(ExitStack):
    """`files` are copied into each volume of that name. `image` runs Affix's containers."""

    def __init__(self, overlay, folder, image, secrets, files):
        super().__init__()
        self.running = {}
        self.network = self.enter_context(Network())
        self.callback(lambda: [self.kill(name) for name in list(self.running)])
        self._folder, self._image, self._secrets, self._files = folder, image, secrets, files
        self._config = {e["metadata"]["name"]: e["data"] for e in manifests(overlay, "ConfigMap")}
        self._workloads = {
            f"{workload['metadata']['name']}-{number}": workload["spec"]
            for kind in ("StatefulSet", "Deployment")
            for workload in manifests(overlay, kind)
            for number in range(workload["spec"]["replicas"])
        }
        services = [e for e in manifests(overlay, "Service") if "clusterIP" not in e["spec"]]
        self._services = {f"10.77.1.{n}": service for n, service in enumerate(services, 1)}
        self._holders = {}

    def start_all(self):
        for name in sorted(self._workloads, key=lambda name: not name.startswith("redis")):
            self.start(name)

    def start(self, name):
        """On a new host. Only its claims' volumes are those of its last life."""
        workload = self._workloads[name]
        labels = workload["template"]["metadata"]["labels"]
        metadata = {"labels": labels | {"statefulset.kubernetes.io/pod-name": name}}
        pod = Pod(name, workload["template"] | {"metadata": metadata}, self.network.add_host())
        self.running[name] = pod
        self._bind_services()
        for container in pod.template["spec"]["containers"]:
            command = [*container["command"], *container.get("args", [])]
            log = self._folder / f"{name}-{container['name']}.log"
            pod.containers.append(Container(self._confined(pod, container, command), log))
        return pod

    def kill(self, name):
        pod = self.running.pop(name)
        for container in pod.containers:
            container.kill()
        self._bind_services()
        return pod

    def _confined(self, pod, container, command):
        fields = {"metadata.name": pod.name, "status.podIP": pod.host.address}
        environment = environment_of(container, self._secrets, fields)
        security = pod.template["spec"]["securityContext"]
        user = f"{security['runAsUser']}:{security['runAsGroup']}"
        mounts = self._name_files(pod)
        for mount in container["volumeMounts"]:
            volume = self._volume(pod, mount["name"])
            mounts[mount["mountPath"]] = volume and volume / mount.get("subPath", "")
        image = self._image if re.search(r"/affix:", container["image"]) else this_machine()
        words = [expand(word, environment) for word in command]
        return confined(pod.host, image, user, environment, mounts, words)

    def _volume(self, pod, name):
        spec = pod.template["spec"]
        source = next((each for each in spec["volumes"] if each["name"] == name), None)
        if source and source.get("emptyDir", {}).get("medium") == "Memory":
            return None
        life = f"{pod.name}-at-{pod.host.address}" if source else pod.name
        folder = self._folder / life / name
        if not folder.exists():
            folder.mkdir(parents=True)
            if name in self._files:
                shutil.copytree(self._files[name], folder, dirs_exist_ok=True)
            for file, text in self._contents(source or {}).items():
                (folder / file).write_text(text)
            for path in (folder, *folder.rglob("*")):
                os.chown(path, 0, spec["securityContext"]["fsGroup"])
                path.chmod(0o2775 if path.is_dir() else 0o664)
        return folder

    def _contents(self, source):
        if "configMap" in source:
            return self._config[source["configMap"]["name"]]
        return self._secrets[source["secret"]["secretName"]] if "secret" in source else {}

    def _name_files(self, pod):
        names = {address: each["metadata"]["name"] for address, each in self._services.items()}
        names |= {"127.0.0.1": "localhost", pod.host.address: os.uname().nodename}
        hosts, resolver = (self._folder / f"{each}-{pod.host.address}" for each in ("hosts", "dns"))
        hosts.write_text("".join(f"{address} {name}\n" for address, name in names.items()))
        resolver.write_text("")
        return {"/etc/hosts": hosts, "/etc/resolv.conf": resolver}

    def _bind_services(self):
        """Each Service's address stays with one of its pods for as long as that one lives."""
        for address, service in self._services.items():
            selector = {"matchLabels": service["spec"]["selector"]}
            hosts = [pod.host for pod in self.running.values() if selects(selector, pod.template)]
            if hosts and self._holders.get(address) not in hosts:
                self.network.move(address, self._holders.get(address), hosts[0])
                self._holders[address] = hosts[0]
