"""The registry on real Redis servers that fail over, with Sentinel and without, and over TLS."""

import signal
import subprocess
from contextlib import closing, suppress

import pytest

from affix.actors.registry import open_registry
from affix.actors.registry.interface import Declaration, RegistryError, StoredResponse
from support.kubernetes import free_ports
from support.programs import find_program
from support.redis_server import PASSWORD, SENTINEL_PASSWORD, RedisServer, SentinelServer
from support.waiting import wait_for

BEFORE, AFTER = (Declaration("", "span", name, f"text {name}") for name in ("before", "after"))


def write(registry, row):
    return registry.write({row.key: row}, registry.revision())


def revision_on(server):
    return server.command("HGET", "affix:{affix}:meta", "revision")


def wait_until_following(primary):
    wait_for(lambda: primary.command("WAIT", 1, 100))


def test_nothing_is_acknowledged_that_no_replica_has(tmp_path, monkeypatch):
    response = StoredResponse("id", "", "turn", "envelope")
    with (
        RedisServer(tmp_path / "a") as primary,
        RedisServer(tmp_path / "b", replicaof=f"127.0.0.1 {primary.port}") as replica,
        closing(open_registry(tmp_path, primary.url)) as registry,
    ):
        wait_until_following(primary)
        assert write(registry, BEFORE) == revision_on(replica)
        replica.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr("affix.actors.registry.redis._REPLICA_MILLISECONDS", 50)
        for change in (
            lambda: write(registry, AFTER),
            lambda: registry.write({BEFORE.key: None}, registry.revision()),
            lambda: registry.keep_response("", response, {"id": 4e9}, 10**6),
            lambda: registry.forget_response("", "id"),
        ):
            with pytest.raises(RegistryError, match="no replica has confirmed"):
                change()
        monkeypatch.undo()
        replica.process.send_signal(signal.SIGCONT)
        assert write(registry, AFTER) == revision_on(replica)


def test_writes_follow_an_address_that_has_moved_to_a_new_primary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("r")
    address = folder / "primary"
    address.symlink_to(folder / "a.sock")
    with (
        RedisServer(folder / "a", unixsocket=folder / "a.sock") as old,
        RedisServer(
            folder / "b", unixsocket=folder / "b.sock", replicaof=f"127.0.0.1 {old.port}"
        ) as new,
        closing(open_registry(folder, f"unix://:{PASSWORD}@{address}")) as registry,
    ):
        wait_until_following(old)
        revision = write(registry, BEFORE)
        new.command("REPLICAOF", "NO", "ONE")
        old.command("REPLICAOF", "127.0.0.1", new.port)
        with pytest.raises(RegistryError, match="read only"):
            write(registry, AFTER)

        address.unlink()
        address.symlink_to(folder / "b.sock")
        assert write(registry, AFTER) == revision_on(new) != revision
        assert registry.read([BEFORE.key, AFTER.key]) == [BEFORE, AFTER]


def test_sentinel_leads_to_the_replica_once_the_primary_is_killed(tmp_path):
    with (
        RedisServer(tmp_path / "a") as old,
        RedisServer(tmp_path / "b", replicaof=f"127.0.0.1 {old.port}") as new,
    ):
        wait_until_following(old)
        with SentinelServer(tmp_path / "s", old.port) as sentinel:
            [silent] = free_ports(1)
            hosts = f"127.0.0.1:{silent},127.0.0.1:{sentinel.port}"
            url = f"redis+sentinel://:{PASSWORD}@{hosts}/main?sentinel_password={SENTINEL_PASSWORD}"
            with closing(open_registry(tmp_path, url)) as registry:
                revision = write(registry, BEFORE)
                wait_for(lambda: sentinel.command("SENTINEL", "REPLICAS", "main"))
                old.kill()

                def written():
                    with suppress(RegistryError):
                        return write(registry, AFTER)

                wait_for(written)
                assert revision_on(new) == registry.revision() != revision
                assert registry.read([BEFORE.key, AFTER.key]) == [BEFORE, AFTER]

            for wrong in (url.replace("/main", "/other"), url + "x"):
                with pytest.raises(RegistryError, match=f"through {hosts}") as caught:
                    open_registry(tmp_path, wrong)
                assert PASSWORD not in str(caught.value)
                assert SENTINEL_PASSWORD not in str(caught.value)


def test_tls_is_spoken_to_redis_and_to_sentinels_and_certificates_are_checked(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
    )
    command = [find_program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, capture_output=True, check=True)
    tls = {"tls-cert-file": certificate, "tls-key-file": key, "tls-ca-cert-file": certificate}
    tls |= {"tls-auth-clients": "no", "tls-replication": "yes"}
    port, sentinel_port = free_ports(2)
    with (
        RedisServer(tmp_path / "a", **tls, **{"tls-port": port}),
        SentinelServer(tmp_path / "s", port, **tls, **{"tls-port": sentinel_port}),
    ):
        direct = f"rediss://:{PASSWORD}@127.0.0.1:{port}/3?"
        watched = f"rediss+sentinel://:{PASSWORD}@127.0.0.1:{sentinel_port}/main/3?"
        watched += f"sentinel_password={SENTINEL_PASSWORD}&"
        trust = f"ssl_ca_certs={certificate}"
        with closing(open_registry(tmp_path, direct + trust)) as registry:
            write(registry, BEFORE)
        with closing(open_registry(tmp_path, watched + trust)) as registry:
            assert registry.read([BEFORE.key]) == [BEFORE]
        for url in (direct, watched):
            with pytest.raises(RegistryError, match="certificate verify failed"):
                open_registry(tmp_path, url)


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://:hush@127.0.0.1:1",
        "redis+sentinel://:hush@127.0.0.1:1,/main",
        "redis+sentinel://:hush@127.0.0.1:port/main",
        "redis+sentinel://:hush@127.0.0.1:1/main/first",
        "redis+sentinel://127.0.0.1:1/hush@127.0.0.1:1",
        "redis+sentinel://:hush@127.0.0.1:1/main?colour=red",
        "redis://:hush@127.0.0.1:1?ssl_ca_certs=ca.pem",
    ],
)
def test_a_bad_url_is_refused_with_the_form_expected_and_without_its_password(tmp_path, url):
    with pytest.raises(
        RegistryError, match=f"expected {url.split(':')[0].replace('+', '.')}:"
    ) as e:
        open_registry(tmp_path, url)
    assert "hush" not in str(e.value)
