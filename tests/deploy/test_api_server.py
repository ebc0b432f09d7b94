"""The overlays against a real Kubernetes API server."""

import pytest

from support.kubernetes import OVERLAYS, api_server, manifests, ray_groups, with_components

pytestmark = pytest.mark.slow
APPLY = ("apply", "--server-side", "--validate=strict")


@pytest.fixture(scope="module")
def kubectl(reference_dir, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        kubectl.attempt(*APPLY, "-f", reference_dir / "k8s/ray.io_rayservices.yaml")
        kubectl.wait_for("get", "rayservices")
        kubectl(*APPLY, "-f", OVERLAYS.parent / "base/namespace.yaml")
        yield kubectl


@pytest.mark.parametrize(
    ("overlay", "device"), [("cpu", "cpu"), ("gpu", "cuda"), ("gpu-70b", "cuda")]
)
def test_an_overlay_applies_with_strict_validation(kubectl, overlay, device):
    kubectl(*APPLY, "-k", OVERLAYS / overlay)
    stored = kubectl("get", "rayservice/affix", "-n", "affix", "-o=jsonpath={.spec.serveConfigV2}")
    assert f"device: {device}" in stored


@pytest.mark.parametrize("overlay", ["cpu", "gpu", "gpu-70b"])
def test_the_templates_make_valid_pods_under_restricted_security(kubectl, overlay):
    """KubeRay's schema checks a template's types, but not that a pod could be made of it."""
    for group in ray_groups(overlay):
        create_pod(kubectl, group["template"])


def test_the_components_apply_with_strict_validation(kubectl, tmp_path):
    """Over a running layout, so they change no field that is immutable."""
    kubectl(*APPLY, "-k", OVERLAYS / "gpu")
    overlay = with_components("gpu", tmp_path)
    kinds = "RayService StatefulSet PersistentVolumeClaim Service PodDisruptionBudget NetworkPolicy"
    for kind in kinds.split():
        for manifest in manifests(overlay, kind):
            kubectl(*APPLY, "--dry-run=server", "-f-", manifest=manifest)
    for group in ray_groups(overlay):
        create_pod(kubectl, group["template"])


def test_the_plain_overlay_applies_and_needs_no_operator(kubectl, tmp_path):
    """The server warns of a workload whose pods would break the security level."""
    kubectl("label", "namespace/affix", "pod-security.kubernetes.io/warn=restricted")
    for overlay in (OVERLAYS / "plain", with_components("plain", tmp_path, "keys-file")):
        applied = kubectl(*APPLY, "--dry-run=server", "-k", overlay)
        assert "statefulset.apps/affix-decoder" in applied and "ray.io" not in applied


def test_the_server_refuses_what_is_wrong(kubectl):
    [service] = manifests("cpu", "RayService")
    service["spec"]["rayClusterConfig"]["enableAutoscaling"] = True
    assert "enableAutoscaling" in kubectl.attempt(*APPLY, "-f-", manifest=service).stderr

    template = ray_groups("cpu")[0]["template"]
    del template["spec"]["securityContext"]
    with pytest.raises(AssertionError, match="PodSecurity"):
        create_pod(kubectl, template)


def create_pod(kubectl, template):
    metadata = template["metadata"] | {"name": "trial", "namespace": "affix"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    kubectl("create", "--dry-run=server", "--validate=strict", "-f-", manifest=pod)
