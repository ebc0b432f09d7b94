"""Gives Serve a config, as Ray's dashboard does for KubeRay."""

import time
from contextlib import contextmanager

from support.waiting import wait_for


def parsed(config):
    from ray.serve.schema import ServeDeploySchema

    return ServeDeploySchema.model_validate(config)


@contextmanager
def fresh_serve_client():
    """Or the next test would talk to this cluster's controller."""
    from ray.serve.context import _set_global_client

    try:
        yield
    finally:
        _set_global_client(None)


def submit(config):
    from ray import serve
    from ray.serve.context import _get_global_client

    serve.start(proxy_location=config["proxy_location"], http_options=config["http_options"])
    _get_global_client().deploy_apps(parsed(config))


def deploy(config, name="affix"):
    """Waits until the application is running, and returns its `running_replicas`."""
    from ray import serve

    def running():
        time.sleep(0.5)
        application = serve.status().applications[name]
        assert application.status != "DEPLOY_FAILED", application
        return application.status == "RUNNING"

    submit(config)
    wait_for(running, 300)
    return running_replicas(name)


def running_replicas(name="affix"):
    """Each deployment's nodes."""
    from ray.serve.context import _get_global_client

    deployments = _get_global_client().get_serve_details()["applications"][name]["deployments"]
    return {
        name: [each["node_id"] for each in deployment["replicas"] if each["state"] == "RUNNING"]
        for name, deployment in deployments.items()
    }
