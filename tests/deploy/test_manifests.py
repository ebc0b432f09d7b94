"""What no schema checks: that the manifests agree with each other, the settings and the image."""

import os
import re
import tomllib
from importlib.metadata import version
from unittest.mock import patch

import pytest

from affix.cluster.launch.settings import Settings
from affix.utils.sizes import parse_size
from support.kubernetes import (
    affix_pods,
    container_of,
    environment_of,
    manifests,
    ray_groups,
    ray_service,
    selects,
    serve_config,
    with_components,
)
from support.programs import ROOT

SECRETS = {"affix": dict.fromkeys(["api-key", "redis-password", "ray-token"], "secret")}
each_overlay = pytest.mark.parametrize("overlay", ["cpu", "gpu", "gpu-70b"])


@pytest.fixture(params=["gpu", "highly-available", "plain"])
def layout(request, tmp_path):
    if request.param == "highly-available":
        return with_components("gpu", tmp_path, request.param)
    return request.param


def settings_of(overlay):
    """Any node may build the application, so all must agree."""
    [application] = serve_config(overlay)["applications"]
    maps = {each["metadata"]["name"]: each["data"] for each in manifests(overlay, "ConfigMap")}
    loaded = set()
    for pod in affix_pods(overlay):
        variables = environment_of(container_of(pod), SECRETS, {"status.podIP": ""})
        for source in container_of(pod).get("envFrom", ()):
            variables |= maps[source["configMapRef"]["name"]]
        with patch.dict(os.environ, variables):
            loaded.add(Settings.load(application["args"]))
    [settings] = loaded
    return settings


def size(quantity):
    return parse_size(quantity + "B")


@each_overlay
def test_a_worker_has_room_for_one_decoder_and_its_tiers(overlay):
    settings, (_, workers, _) = settings_of(overlay), ray_groups(overlay)
    resources = container_of(workers)["resources"]
    volumes = {volume["name"]: volume for volume in workers["template"]["spec"]["volumes"]}
    object_store = int(workers["rayStartParams"]["object-store-memory"])
    shared = volumes["shared-memory"]["emptyDir"]
    spills = volumes["state"]["ephemeral"]["volumeClaimTemplate"]["spec"]["resources"]

    assert int(resources["requests"]["cpu"]) // settings.threads == settings.tensor_parallel_size
    gpus = settings.tensor_parallel_size if settings.device == "cuda" else 0
    assert int(resources["limits"].get("nvidia.com/gpu", 0)) == gpus
    assert shared["medium"] == "Memory"
    assert settings.host_cache / 0.7 <= object_store < size(shared["sizeLimit"])
    assert object_store + (settings.device_cache or 0) < 0.6 * size(resources["limits"]["memory"])
    assert settings.disk_cache < size(spills["requests"]["storage"])
    assert workers["minReplicas"] == settings.replicas
    assert workers["maxReplicas"] > settings.max_replicas


def test_a_plain_worker_has_room_too():
    settings, (_, workers, ingresses) = settings_of("plain"), affix_pods("plain")
    options = dict(word.split("=") for word in container_of(workers)["args"])
    volumes = {volume["name"]: volume for volume in workers["template"]["spec"]["volumes"]}
    claims = {each["metadata"]["name"]: each["spec"] for each in workers["volumeClaimTemplates"]}
    shared = size(volumes["shared-memory"]["emptyDir"]["sizeLimit"])

    assert int(options["--num-cpus"]) == settings.threads
    assert settings.host_cache / 0.7 <= int(options["--object-store-memory"]) < shared
    assert settings.disk_cache < size(claims["state"]["resources"]["requests"]["storage"])
    # An upgrade moves them one at a time, and the last keeps the old cluster answering.
    assert settings.every_node and min(workers["replicas"], ingresses["replicas"]) > 1


def test_rays_autoscaler_finds_a_pod_for_each_ingress_and_no_other_place(tmp_path):
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _get_ray_resources_from_group_spec,
    )

    for overlay, count in (("gpu", 1), (with_components("gpu", tmp_path, "highly-available"), 2)):
        settings, groups = settings_of(overlay), ray_groups(overlay)
        offered = [_get_ray_resources_from_group_spec(each, each is groups[0]) for each in groups]
        assert [settings.ingress_resource in each for each in offered] == [False, False, True]
        assert [bool(each.get("CPU")) for each in offered] == [False, True, False]
        assert settings.ingresses == settings.replicas == count
        assert all(each["minReplicas"] == count < each["maxReplicas"] for each in groups[1:])


def test_both_highly_available_layouts_use_redis_alike(tmp_path):
    """Only the plain one's pods can be run without an operator."""
    overlay = with_components("gpu", tmp_path, "highly-available")
    options = ray_service(overlay)["rayClusterConfig"]["gcsFaultToleranceOptions"]
    head = environment_of(container_of(affix_pods("plain")[0]), SECRETS, {"status.podIP": ""})
    assert options["redisAddress"] == head["RAY_REDIS_ADDRESS"]
    assert settings_of(overlay).redis_url == settings_of("plain").redis_url
    assert manifests(overlay, "StatefulSet")[0] in manifests("plain", "StatefulSet")
    # The two clusters of an upgrade must not share a control store.
    assert "externalStorageNamespace" not in options
    assert head["RAY_external_storage_namespace"] == head["HEAD"] == "affix-head-1"


def test_requests_have_time_to_drain(layout):
    drain_timeout = settings_of(layout).drain_timeout
    for pod in affix_pods(layout)[1:]:
        hook = container_of(pod)["lifecycle"]["preStop"]["exec"]["command"][-1]
        deadline = int(re.search(r"--deadline-remaining-seconds (\d+)", hook)[1])
        assert drain_timeout < deadline < pod["template"]["spec"]["terminationGracePeriodSeconds"]
    for service in manifests(layout, "RayService"):
        assert drain_timeout < service["spec"]["rayClusterDeletionDelaySeconds"]


def redis_of(overlay):
    [redis] = [e for e in manifests(overlay, "StatefulSet") if e["metadata"]["name"] == "redis"]
    return redis["spec"]


def test_only_the_api_is_open_to_other_pods_and_every_pod_has_a_policy(layout):
    policies = [policy["spec"] for policy in manifests(layout, "NetworkPolicy")]
    open_to_all = [rule for each in policies for rule in each["ingress"] if "from" not in rule]
    assert open_to_all == [{"ports": [{"port": 8000, "protocol": "TCP"}]}]
    for pod in (*affix_pods(layout), redis_of(layout)):
        assert sum(selects(each["podSelector"], pod["template"]) for each in policies) == 1


def test_whoever_needs_redis_is_let_in(layout):
    redis, policies = redis_of(layout), manifests(layout, "NetworkPolicy")
    [[rule]] = [each["spec"]["ingress"] for each in policies if each["metadata"]["name"] == "redis"]
    containers = redis["template"]["spec"]["containers"]
    listening = {port["containerPort"] for each in containers for port in each["ports"]}
    assert {port["port"] for port in rule["ports"]} == listening
    for pod in (*affix_pods(layout), *[redis] * (redis["replicas"] > 1)):
        assert any(selects(peer["podSelector"], pod["template"]) for peer in rule["from"])


def test_a_disruption_budget_keeps_whatever_requests_need(layout):
    budgets = [each["spec"]["selector"] for each in manifests(layout, "PodDisruptionBudget")]
    pods = (*affix_pods(layout), redis_of(layout))
    counts = [sum(selects(budget, pod["template"]) for budget in budgets) for pod in pods]
    assert counts == ([1, 1, 1, 0] if layout == "gpu" else [0, 1, 1, 1])


@each_overlay
def test_the_persistent_volumes_are_claimed(overlay, tmp_path):
    overlay = with_components(overlay, tmp_path)
    claims = {each["metadata"]["name"] for each in manifests(overlay, "PersistentVolumeClaim")}
    volumes = {each["name"]: each for each in ray_groups(overlay)[1]["template"]["spec"]["volumes"]}
    assert {volumes[n]["persistentVolumeClaim"]["claimName"] for n in ("models", "state")} == claims


@pytest.mark.parametrize(
    "parts", [("cpu",), ("gpu-70b",), ("gpu", "highly-available"), ("plain",)], ids="+".join
)
def test_the_ingresses_alone_have_the_keys_and_are_scraped(parts, tmp_path):
    overlay = with_components(parts[0], tmp_path, *parts[1:], "keys-file", "service-monitor")
    pods, folder = affix_pods(overlay), str(settings_of(overlay).keys_file.parent)
    mounts = [[each["mountPath"] for each in container_of(pod)["volumeMounts"]] for pod in pods]
    assert [folder in each for each in mounts] == [False, False, True]

    [monitor] = [each["spec"] for each in manifests(overlay, "ServiceMonitor")]
    [service] = [e for e in manifests(overlay, "Service") if selects(monitor["selector"], e)]
    [port], [endpoint] = service["spec"]["ports"], monitor["endpoints"]
    assert port["name"] == endpoint["port"]
    assert port["targetPort"] in [each["name"] for each in container_of(pods[2])["ports"]]
    scraped = {"matchLabels": service["spec"]["selector"]}
    assert [selects(scraped, pod["template"]) for pod in pods] == [False, False, True]
    address = "{name}.{namespace}.svc:{port}".format(**service["metadata"], port=port["port"])
    assert endpoint["relabelings"][0]["replacement"] == address


@pytest.mark.parametrize("parts", [("cpu",), ("gpu", "highly-available"), ("plain",)], ids="+".join)
def test_with_tls_whoever_serves_or_calls_redis_has_the_certificates(parts, tmp_path):
    overlay = with_components(parts[0], tmp_path, *parts[1:], "tls")
    ours = [container_of(pod) for pod in affix_pods(overlay)]
    servers = redis_of(overlay)["template"]["spec"]["containers"]
    for container in (*ours, *servers):
        assert "/tls" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert all("--port 0" in server["args"] for server in servers)
    settings = settings_of(overlay)
    assert settings.registry_url.startswith("rediss") and str(settings.link_tls) == "/tls"
    heads = [manifests(overlay, "RayService"), ours[0]]
    assert ("rediss://redis-sentinel" in str(heads)) == (len(servers) > 1)


def test_pods_keep_the_labels_that_the_operators_services_select():
    for group in ray_groups("gpu"):
        labels = group["template"]["metadata"]["labels"]
        assert not labels.keys() & {"app.kubernetes.io/name", "app.kubernetes.io/created-by"}


@each_overlay
def test_rays_version_is_the_images(overlay):
    ray_version = ray_service(overlay)["rayClusterConfig"]["rayVersion"]
    assert ray_version.split(".")[:2] == version("ray").split(".")[:2]


@pytest.mark.parametrize("overlay", ["cpu", "gpu", "gpu-70b", "plain"])
def test_the_tag_and_the_user_match_the_image(overlay):
    dockerfile = (ROOT / "Dockerfile").read_text()
    for pod in affix_pods(overlay):
        assert f":{version('affix-serve')}-" in container_of(pod)["image"]
        assert f"USER {pod['template']['spec']['securityContext']['runAsUser']}:" in dockerfile


def test_the_build_context_holds_what_the_package_is_made_of():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= {*project["project"]["license-files"]}
    needed |= {*project["tool"]["setuptools"]["package-dir"].values()}
    assert set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)) == needed
