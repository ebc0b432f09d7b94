import argparse
import os
import pickle
import re
from pathlib import Path
from unittest.mock import patch

import pytest

from affix.cluster.commands.serve import add_arguments
from affix.cluster.launch.settings import Settings


def load(given, variables):
    with patch.dict(os.environ, variables):
        return Settings.load(given)


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return Settings.load(vars(parser.parse_args(flags)))


def test_a_flag_a_variable_and_an_application_argument_mean_the_same():
    flags = ["a/b", "--replicas=2", "--host-cache=1GiB", "--discover", "--allowed-hosts=x, y"]
    variables = {
        "AFFIX_MODEL": "a/b",
        "AFFIX_REPLICAS": "2",
        "AFFIX_HOST_CACHE": "1GiB",
        "AFFIX_DISCOVER": "True",
        "AFFIX_ALLOWED_HOSTS": "x,y",
    }
    arguments = {
        "model": "a/b",
        "replicas": 2,
        "host-cache": 2**30,
        "discover": True,
        "allowed_hosts": ["x", "y"],
    }
    expected = Settings(
        model="a/b", replicas=2, host_cache=2**30, discover=True, allowed_hosts=("x", "y")
    )
    assert from_flags(*flags) == load({}, variables) == expected
    assert load(arguments, {}) == expected


def test_what_is_given_beats_a_variable_even_if_it_is_zero_or_false():
    variables = {"AFFIX_DISK_CACHE": "1GiB", "AFFIX_DISCOVER": "1", "AFFIX_PORT": ""}
    settings = load({"disk_cache": 0, "discover": False}, variables)
    assert (settings.disk_cache, settings.discover, settings.port) == (0, False, 8000)


@pytest.mark.parametrize(
    ("given", "variables", "message"),
    [
        ({"replica": 2}, {}, "no setting 'replica'; did you mean 'replicas'"),
        ({"replicas": 0}, {}, "--replicas: .* greater than or equal to 1, not '?0"),
        ({}, {"AFFIX_ANCHOR_RATIO": "nan"}, "AFFIX_ANCHOR_RATIO: .* not 'nan'"),
        ({"host_cache": "lots"}, {}, "--host-cache: .*lots"),
        ({"kv_ttl": 0.5}, {}, "--kv-ttl: .* greater than or equal to 1"),
        ({"replicas": True}, {}, "--replicas: .* integer"),
        ({"device": "gpu"}, {}, "--device: .* 'auto', 'cpu' or 'cuda', not 'gpu'"),
        ({"name": "../a"}, {}, "--name: .* not '../a'"),
        ({"otlp_endpoint": "ftp://:hush@x"}, {}, "--otlp-endpoint: (?!.*hush)"),
        ({"api_key": ""}, {}, "--api-key: it is empty"),
        ({"replicas": 3, "max_replicas": 2}, {}, "--max-replicas .2. is below --replicas .3."),
    ],
)
def test_a_bad_value_is_refused_with_its_source(given, variables, message):
    with pytest.raises(ValueError, match=message):
        load(given, variables)


def test_secrets_lose_their_newline_and_stay_out_of_the_repr():
    settings = load({"redis_url": "redis://:hush@x"}, {"AFFIX_API_KEY": "hush\n"})
    assert settings.api_key == "hush"
    assert "hush" not in repr(settings)


def test_text_is_taken_as_people_type_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"AFFIX_LOG_LEVEL": "DEBUG ", "AFFIX_STATE_DIR": "a", "AFFIX_MODEL": "."}
    settings = load({"api_key": 123, "allowed_origins": ""}, variables)
    assert (settings.log_level, settings.api_key, settings.allowed_origins) == ("debug", "123", ())
    assert (settings.state_dir, settings.model) == (tmp_path / "a", str(tmp_path))


def test_another_process_variables_change_nothing(monkeypatch):
    sent = pickle.dumps(Settings.load({}))
    monkeypatch.setenv("AFFIX_PORT", "1")
    assert pickle.loads(sent).port == Settings.load({}, variables=False).port == 8000


def test_only_loopback_may_go_without_a_key_or_consent():
    for host in ("127.0.0.1", "::1", "localhost"):
        Settings().check_exposure(host)
    for host in ("0.0.0.0", "::", "server.example"):
        Settings(api_key="k").check_exposure(host)
        Settings(allow_no_key=True).check_exposure(host)
        with pytest.raises(ValueError, match="--allow-no-key"):
            Settings().check_exposure(host)


@pytest.mark.parametrize(
    ("url", "secured"),
    [
        ("redis://:pw@host/0", "rediss://:pw@host/0?"),
        ("rediss://host", "rediss://host?"),
        ("redis+sentinel://a,b/main?sentinel_password=x", "rediss+sentinel://a,b/main?sent"),
    ],
)
def test_an_authority_turns_tls_to_redis_on(url, secured):
    found = Settings.load({"redis_url": url, "redis_ca": "/my tls/ca.crt"}).registry_url
    assert found.startswith(secured) and found.endswith("ssl_ca_certs=%2Fmy+tls%2Fca.crt")
    assert Settings.load({"redis_url": url}).registry_url == url


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"redis_ca": "ca.crt"}, "--redis-ca needs a --redis-url"),
        ({"redis_ca": "ca.crt", "redis_url": "unix:///run/redis"}, "names a host"),
        ({"every_node": True, "replicas": 2}, "--every-node counts the nodes"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        Settings.load(given)


def test_the_reference_page_lists_exactly_the_settings():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    listed = set(re.findall(r"(?m)^\| `(?:--)?([A-Za-z-]+)", page))
    assert {name.lower().replace("-", "_") for name in listed} == {*Settings.model_fields}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_what_no_flag_or_variable_does(tmp_path, encoding):
    lines = ["# Settings", "model: a/b", "host-cache: 1GiB", "api_key: 0123", "discover: yes"]
    lines += ["allowed-hosts: [x, y]", "revision:", "replicas: 2", "port: 1", "threads: null"]
    (path := tmp_path / "affix.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    assert load({"replicas": 3}, {"AFFIX_CONFIG": str(path), "AFFIX_PORT": "2"}) == Settings(
        model="a/b",
        host_cache=2**30,
        api_key="0123",
        discover=True,
        allowed_hosts=("x", "y"),
        replicas=3,
        port=2,
        config=path,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nreplica: 2", "line 2: there is no setting 'replica'; did you mean 'replicas'"),
        ("host_cache: 0\nhost-cache: 1GiB", "line 2: host_cache is given twice"),
        ('{"replicas": 0}', "line 1: replicas: .* equal to 1"),
        ("api_key: {a: hush}", "line 1: expected one value"),
        ("api_key: 'hush", "line 1: not valid YAML"),
        ("api_key=hush", "expected lines of the form"),
        ("config: other.yaml", "can't name another"),
    ],
)
def test_a_bad_file_is_refused_at_its_line_without_quoting_secrets(tmp_path, text, message):
    (path := tmp_path / "affix.yaml").write_text(text)
    with pytest.raises(ValueError, match=message) as caught:
        from_flags("--config", str(path))
    assert "hush" not in str(caught.value)


def test_an_emoji_that_json_escapes_is_read_whole(tmp_path):
    (config := tmp_path / "affix.json").write_text(r'{"served_model_name": "\ud83d\udc68"}')
    assert Settings.load({"config": config}).served_model_name == "\U0001f468"
