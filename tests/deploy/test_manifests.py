"""What no schema checks: that the manifests agree with each other, the settings and the image."""

import re
import tomllib
from importlib.metadata import version

import pytest
import yaml

from affix.cluster.settings import Settings
from affix.policies.sizes import parse_size
from support.kubernetes import container_of, manifests, ray_groups, ray_service, with_components
from support.programs import ROOT

each_overlay = pytest.mark.parametrize("overlay", ["cpu", "gpu", "gpu-70b"])


def settings_of(overlay):
    [application] = yaml.safe_load(ray_service(overlay)["serveConfigV2"])["applications"]
    return Settings.load(application["args"], environ={})


def size(quantity):
    return parse_size(quantity + "B")


@each_overlay
def test_a_worker_has_room_for_one_decoder_and_its_tiers(overlay):
    settings, (_, workers) = settings_of(overlay), ray_groups(overlay)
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


@each_overlay
def test_requests_have_time_to_drain(overlay):
    settings, (_, workers) = settings_of(overlay), ray_groups(overlay)
    hook = container_of(workers)["lifecycle"]["preStop"]["exec"]["command"][-1]
    deadline = int(re.search(r"--deadline-remaining-seconds (\d+)", hook)[1])
    grace = workers["template"]["spec"]["terminationGracePeriodSeconds"]
    assert settings.drain_timeout < deadline < grace
    assert settings.drain_timeout < ray_service(overlay)["rayClusterDeletionDelaySeconds"]


def test_only_the_api_is_open_to_other_pods_and_every_pod_has_a_policy():
    policies = [policy["spec"] for policy in manifests("gpu", "NetworkPolicy")]
    open_to_all = [rule for each in policies for rule in each["ingress"] if "from" not in rule]
    assert open_to_all == [{"ports": [{"port": 8000, "protocol": "TCP"}]}]
    [redis] = manifests("gpu", "StatefulSet")
    for group in (*ray_groups("gpu"), redis["spec"]):
        assert sum(selects(each["podSelector"], group) for each in policies) == 1


def test_each_ray_pod_has_one_disruption_budget():
    budgets = manifests("gpu", "PodDisruptionBudget")
    for group in ray_groups("gpu"):
        assert sum(selects(budget["spec"]["selector"], group) for budget in budgets) == 1


@each_overlay
def test_the_components_refer_to_what_exists(overlay, tmp_path):
    overlay = with_components(overlay, tmp_path)
    head, workers = ray_groups(overlay)
    claims = {each["metadata"]["name"] for each in manifests(overlay, "PersistentVolumeClaim")}
    volumes = {volume["name"]: volume for volume in workers["template"]["spec"]["volumes"]}
    assert {volumes[n]["persistentVolumeClaim"]["claimName"] for n in ("models", "state")} == claims

    [keys] = [each for each in container_of(head)["volumeMounts"] if each["name"] == "keys"]
    for group in (head, workers):
        [variable] = [each for each in container_of(group)["env"] if "KEYS" in each["name"]]
        settings = Settings.load({}, {variable["name"]: variable["value"]})
        assert str(settings.keys_file.parent) == keys["mountPath"]
    assert keys not in container_of(workers)["volumeMounts"]

    [monitor] = [each["spec"] for each in manifests(overlay, "ServiceMonitor")]
    [service] = [
        e for e in manifests(overlay, "Service") if selects(monitor["selector"], {"template": e})
    ]
    [port] = service["spec"]["ports"]
    assert port["name"] == monitor["endpoints"][0]["port"]
    assert port["targetPort"] in [each["name"] for each in container_of(head)["ports"]]
    scraped = {"matchLabels": service["spec"]["selector"]}
    assert selects(scraped, head) and not selects(scraped, workers)


def test_pods_keep_the_labels_that_the_operators_services_select():
    for group in ray_groups("gpu"):
        labels = group["template"]["metadata"]["labels"]
        assert not labels.keys() & {"app.kubernetes.io/name", "app.kubernetes.io/created-by"}


def selects(selector, group):
    labels = group["template"]["metadata"].get("labels", {})
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        rule["operator"] == "In" and labels.get(rule["key"]) in rule["values"]
        for rule in selector.get("matchExpressions", [])
    )


@each_overlay
def test_versions_and_the_user_match_the_image(overlay):
    dockerfile = (ROOT / "Dockerfile").read_text()
    ray_version = ray_service(overlay)["rayClusterConfig"]["rayVersion"]
    assert ray_version.split(".")[:2] == version("ray").split(".")[:2]
    for group in ray_groups(overlay):
        assert f":{version('affix-serve')}-" in container_of(group)["image"]
        assert f"USER {group['template']['spec']['securityContext']['runAsUser']}:" in dockerfile


def test_the_build_context_holds_what_the_package_is_made_of():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    needed |= {*project["project"]["license-files"]}
    needed |= {*project["tool"]["setuptools"]["package-dir"].values()}
    assert set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)) == needed
