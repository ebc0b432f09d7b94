"""The plain overlay on separate hosts, and a caller on one more."""

import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import yaml

from support.containers import built_image, this_machine
from support.http_calls import ok
from support.kubernetes import OVERLAYS
from support.network import need_namespaces
from support.pods import Pods
from support.waiting import wait_for

HEAD = "affix-head-1-0"
INGRESSES = ("affix-ingress-0", "affix-ingress-1")
DECODERS = ("affix-decoder-0", "affix-decoder-1")
SECRETS = {
    "affix": {"api-key": "test-key", "redis-password": "0123abcd", "ray-token": "4567ef89"},
    "affix-keys": {"keys.yaml": "tenant-key: other\n"},
}


@contextmanager
def plain_cluster(model, folder, **settings):
    """From the image in the folder that TEST_IMAGE names, or else from this checkout."""
    need_namespaces()
    built = os.environ.get("TEST_IMAGE")
    image = built_image(Path(built)) if built else this_machine()
    shutil.copytree(model, folder / "models/model")
    overlay = _overlay(folder / "overlay", settings)
    with Pods(overlay, folder, image, SECRETS, {"models": folder / "models"}) as pods:
        pods.start_all()
        cluster = PlainCluster(pods)
        cluster.wait_until_whole(420)
        yield cluster


def _overlay(folder, settings):
    """As a user would write it. Only the application's settings change."""
    config = yaml.safe_load((OVERLAYS / "plain/serve.yaml").read_text())
    [application] = config["applications"]
    application["args"] |= {"model": "/models/model", "threads": 1, **settings}
    generator = {"name": "affix-serve", "namespace": "affix", "behavior": "replace"}
    kustomization = {
        "resources": [os.path.relpath(OVERLAYS / "plain", folder)],
        "components": [os.path.relpath(OVERLAYS.parent / "components/keys-file", folder)],
        "configMapGenerator": [generator | {"files": ["serve.yaml"]}],
    }
    folder.mkdir()
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return folder


class PlainCluster:
    def __init__(self, pods):
        self.pods = pods
        self.caller = pods.network.add_host()

    def client(self, ingress, key=SECRETS["affix"]["api-key"], seconds=120):
        """Use it on one of the caller's threads."""
        return httpx.Client(
            base_url=f"http://{self.pods.running[ingress].host.address}:8000",
            headers={"Authorization": f"Bearer {key}"},
            timeout=seconds,
            trust_env=False,
            verify=False,  # There is no TLS, and loading certificates is slow.
        )

    def request(self, method, path, body=None, ingress=INGRESSES[0], **options):
        with self.client(ingress, **options) as http:
            return self.caller.call(lambda: http.request(method, path, json=body))

    def complete(self, body, ingress=INGRESSES[0]):
        return ok(self.request("POST", "/v1/completions", body, ingress))

    def state(self, ingress=INGRESSES[0]):
        return ok(self.request("GET", "/v1/cluster", ingress=ingress, seconds=30))

    def replicas(self, ingress=INGRESSES[0]):
        with suppress(httpx.TransportError, AssertionError):
            return {replica["id"] for replica in self.state(ingress)["replicas"]}
        return set()

    def passes(self, pod, probe):
        return self.caller.call(self.pods.running[pod].passes, probe)

    def serve_status(self):
        """What Serve's controller knows, or nothing while it is away."""
        url = "http://127.0.0.1:8265/api/serve/applications/"
        headers = {"Authorization": f"Bearer {SECRETS['affix']['ray-token']}"}

        def ask():
            with suppress(httpx.HTTPError):
                response = httpx.get(url, headers=headers, trust_env=False, verify=False)
                return response.raise_for_status().json()["applications"].get("affix", {})
            return {}

        return self.pods.running[HEAD].host.call(ask)

    def wait_until_whole(self, seconds=240):
        """Until each pod has its replica, and each ingress has both decoders."""

        def whole():
            status = self.serve_status()
            assert status.get("status") != "DEPLOY_FAILED", status
            placed = {
                replica["node_ip"]: replica["replica_id"]
                for deployment in status.get("deployments", {}).values()
                for replica in deployment["replicas"]
                if replica["state"] == "RUNNING"
            }
            addresses = {n: self.pods.running[n].host.address for n in (*INGRESSES, *DECODERS)}
            return (
                placed.keys() >= set(addresses.values())
                and all(self.passes(name, "readinessProbe") for name in addresses)
                and all(len(self.replicas(ingress)) == len(DECODERS) for ingress in INGRESSES)
            )

        self.wait_for(whole, seconds)

    def wait_for(self, condition, seconds=120):
        return wait_for(condition, seconds, pause=1, details=self._logs)

    def _logs(self):
        logs = (each.log for pod in self.pods.running.values() for each in pod.containers)
        return "\n".join(f"--- {log}\n{log.read_text()[-1000:]}" for log in logs)
