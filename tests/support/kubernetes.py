"""The manifests as Kustomize renders them, and a real API server to give them to."""

import os
import re
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import cache

import yaml

from support.programs import ROOT, find_program

OVERLAYS = ROOT / "k8s/overlays"


@cache
def _rendered(overlay):
    command = [find_program("kubectl"), "kustomize", OVERLAYS / overlay]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def with_components(overlay, folder, *names):
    """A user's own overlay, with these components or all. It serves as an overlay's name."""
    everything = OVERLAYS.parent / "components"
    components = [everything / name for name in names] or sorted(everything.iterdir())
    kustomization = {
        "resources": [os.path.relpath(OVERLAYS / overlay, folder)],
        "components": [os.path.relpath(each, folder) for each in components],
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return folder


def manifests(overlay, kind):
    return [each for each in yaml.safe_load_all(_rendered(overlay)) if each["kind"] == kind]


def ray_service(overlay):
    [service] = manifests(overlay, "RayService")
    return service["spec"]


def ray_groups(overlay):
    """The head's group, the decoders' and the ingresses'."""
    cluster = ray_service(overlay)["rayClusterConfig"]
    return cluster["headGroupSpec"], *cluster["workerGroupSpecs"]


def serve_config(overlay):
    if manifests(overlay, "RayService"):
        return yaml.safe_load(ray_service(overlay)["serveConfigV2"])
    [data] = [e["data"] for e in manifests(overlay, "ConfigMap") if "serve.yaml" in e["data"]]
    return yaml.safe_load(data["serve.yaml"])


def affix_pods(overlay):
    """Whatever holds the templates of the head, the decoders and the ingresses, in any layout."""
    if manifests(overlay, "RayService"):
        return ray_groups(overlay)
    workloads = manifests(overlay, "Deployment") + manifests(overlay, "StatefulSet")
    by_name = {each["metadata"]["name"]: each["spec"] for each in workloads}
    return tuple(by_name[f"affix-{name}"] for name in ("head-1", "decoder", "ingress"))


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def selects(selector, template):
    labels = template["metadata"].get("labels", {})
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        rule["operator"] == "In" and labels.get(rule["key"]) in rule["values"]
        for rule in selector.get("matchExpressions", [])
    )


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


def environment_of(container, secrets, fields=None):
    """As the kubelet would set it."""
    variables = {}
    for variable in container["env"]:
        name, source = variable["name"], variable.get("valueFrom")
        if not source:
            variables[name] = expand(variable["value"], variables)
        elif "fieldRef" in source:
            variables[name] = fields[source["fieldRef"]["fieldPath"]]
        elif (secret := source["secretKeyRef"])["key"] in secrets[secret["name"]]:
            variables[name] = secrets[secret["name"]][secret["key"]]
        else:
            assert secret["optional"]
    return variables


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def background(command, log):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Kubectl:
    """Talks to one server, whatever the user's own kubeconfig says."""

    def __init__(self, folder, port, token, within):
        file, authority = folder / "kubeconfig", f"{folder}/apiserver.crt"
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": authority}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        file.write_text(yaml.safe_dump(config))
        options = f"--kubeconfig={file}", f"--cache-dir={folder}/cache"
        self._command = [*within, find_program("kubectl"), *options]

    def attempt(self, *words, manifest=None):
        text = manifest and yaml.safe_dump(manifest)
        return subprocess.run([*self._command, *words], input=text, capture_output=True, text=True)

    def __call__(self, *words, manifest=None):
        """Fails on a warning too."""
        result = self.attempt(*words, manifest=manifest)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout

    def wait_for(self, *words):
        deadline = time.monotonic() + 120
        while (result := self.attempt(*words)).returncode:
            assert time.monotonic() < deadline, result.stderr
            time.sleep(0.3)


@contextmanager
def api_server(folder, within=()):
    """`within` begins each command, to run it in another network."""
    etcd, server, openssl = map(find_program, ("etcd", "kube-apiserver", "openssl"))
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{port}" for port in etcd_ports)
    token, key = secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run([openssl, "genrsa", "-out", key, "2048"], capture_output=True, check=True)
    etcd_options = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    server_options = [
        f"--etcd-servers={clients}",
        f"--cert-dir={folder}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=affix-tests",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--kubelet-preferred-address-types=InternalIP",
        # No controller runs to make the accounts that this one looks for.
        "--disable-admission-plugins=ServiceAccount",
    ]
    with (
        background([*within, etcd, *etcd_options], folder / "etcd.log"),
        background([*within, server, *server_options], folder / "apiserver.log"),
    ):
        kubectl = Kubectl(folder, port, token, within)
        kubectl.wait_for("get", "--raw=/readyz")
        yield kubectl
