"""The plain overlay on a real node, deployed as docs/deployment.md says."""

import re
import shutil
import threading
from contextlib import contextmanager, nullcontext

import httpx
import yaml

from support.certificates import tls_folder
from support.http_calls import ok
from support.hub import hub_server
from support.kubernetes_node import ADDRESS, KubernetesNode
from support.programs import ROOT
from support.waiting import wait_for

KEY = "test-key"
_IMAGE = "registry.example.com/affix"
_REDIS_NAMES = "redis", "redis-0", "redis-1", "redis-2", "redis-sentinel"


@contextmanager
def pod_cluster(image, model, folder):
    """`image` is the folder that .ci/build-image filled. The node has a hub with the model."""
    with KubernetesNode() as node:
        for archive in ("redis.tar", "affix.tar"):
            node.load_image(image / archive)
        downloads = []
        with node.network.call(hub_server, model, downloads, ADDRESS) as hub:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
            try:
                manifests = _manifests(folder / "k8s", f"http://{ADDRESS}:{hub.server_port}")
                cluster = PodCluster(node, manifests, downloads)
                cluster.deploy(tls_folder(folder / "tls", others=_REDIS_NAMES))
                with cluster.http:
                    yield cluster
            finally:
                hub.shutdown()


def _manifests(folder, hub):
    """A copy with a tiny model, that fits two cores, and whose stop hooks wait 45 s, not 120."""
    shutil.copytree(ROOT / "k8s", folder)
    plain = folder / "overlays/plain"
    for file in ("head.yaml", "decoders.yaml", "ingresses.yaml"):
        _edit(plain / file, r"requests: \{cpu.*", "requests: {cpu: 100m, memory: 1Gi}")
    for file in ("decoders.yaml", "ingresses.yaml"):
        _edit(plain / file, r"(seconds|Seconds:|sleep) 120", r"\1 45")
    config = yaml.safe_load((plain / "serve.yaml").read_text())
    # Only float32's answers ignore their batch. In turn, every replica meets requests.
    changes = {"dtype": "float32", "routing": "round-robin", "device_cache": "64MiB"}
    changes |= {"model": "acme/tiny", "threads": 1, "drain_timeout": 5}
    config["applications"][0]["args"] |= changes
    (plain / "serve.yaml").write_text(yaml.safe_dump(config))
    variable = {"name": "HF_ENDPOINT", "value": hub}
    patch = [{"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": variable}]
    mine = {
        "resources": ["../overlays/plain"],
        "components": ["../components/tls"],
        "patches": [{"target": {"group": "apps", "name": "affix-.*"}, "patch": yaml.dump(patch)}],
    }
    (folder / "mine").mkdir()
    (folder / "mine/kustomization.yaml").write_text(yaml.safe_dump(mine))
    return folder


def _edit(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text())
    assert count, f"{file} has no {pattern}"
    file.write_text(text)


class PodCluster:
    def __init__(self, node, manifests, downloads):
        self.node, self.caller, self.downloads = node, node.network, downloads
        self._manifests = manifests

    def kubectl(self, *words):
        return self.node.kubectl("-n", "affix", *words)

    def deploy(self, tls):
        self.node.kubectl("apply", "-f", self._manifests / "base/namespace.yaml")
        secrets = {"api-key": KEY, "redis-password": "0123abcd", "ray-token": "4567ef89"}
        literals = (f"--from-literal={name}={value}" for name, value in secrets.items())
        self.kubectl("create", "secret", "generic", "affix", *literals)
        self.kubectl("create", "secret", "generic", "affix-tls", f"--from-file={tls}")
        self.push(1)
        self.apply(1)
        self.wait_for_rollout()
        address = self.kubectl("get", "service/affix-serve-svc", "-o=jsonpath={.spec.clusterIP}")
        self.url = f"http://{address}:8000"
        # Its connections are kept, as real callers' are.
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def push(self, version, image="localhost/affix:built"):
        self.node.ctr("images", "tag", image, f"{_IMAGE}:v{version}")

    def apply(self, version):
        kustomization = self._manifests / "overlays/plain/kustomization.yaml"
        _edit(kustomization, r"newTag: .*", f"newTag: v{version}")
        _edit(kustomization, r"affix-head-\d+", f"affix-head-{version}")
        self.node.kubectl("apply", "-k", self._manifests / "mine")

    def wait_for_rollout(self):
        for workload in ("statefulset/affix-decoder", "deployment/affix-ingress"):
            line = "-n", "affix", "rollout", "status", workload, "--timeout=8m"
            assert not self.node.kubectl.attempt(*line).returncode, self.events()

    def client(self, _):
        return nullcontext(self.http)

    def request(self, method, path, body=None):
        return ok(self.caller.call(lambda: self.http.request(method, path, json=body)))

    def replicas(self):
        return {replica["id"] for replica in self.request("GET", "/v1/cluster")["replicas"]}

    def wait_for(self, condition, seconds=240):
        return wait_for(condition, seconds, pause=1, details=self.events)

    def events(self):
        return self.kubectl("get", "pods,events")[-6000:]
