"""The link to a replica: what crosses it, who may use it, and which way it goes."""

import asyncio
import os
import pickle
import shutil
import socket
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
import pytest
import trustme

from affix.actors.replica import link, protocol
from affix.cluster.routing.backend import RoutedBackend
from affix.cluster.routing.interface import UnavailableError
from affix.cluster.routing.router import RequestRouter
from affix.engine.requests.layout import Encoding, Layout, Private, Shared
from affix.engine.requests.request import Request, Reuse, Sampling
from affix.engine.requests.validation import prepare
from support.certificates import tls_folder
from support.engines import empty_engine, request, text
from support.local_cluster import ignore_closed_loops, until
from support.replica_rig import document, on_rig

pytestmark = pytest.mark.anyio

OTHER_AUTHORITY = trustme.CA()
EXPIRED = {"not_after": datetime(2001, 1, 1, tzinfo=UTC)}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def echoing(tls=None):
    """A replica's end, which answers a call with its length. Also gives what it has heard."""
    heard = []
    ignore_closed_loops()

    async def echo(stream):
        heard.append(message := await stream.receive())
        stream.send(protocol.CallResult(len(message.command)))
        await stream.receive()

    server, address = await link.listen("127.0.0.1", tls, echo)
    try:
        yield address, heard
    finally:
        await server.stop(None)


async def ask(address, tls=None, words=b"ferry"):
    async def talk(stream):
        stream.send(protocol.StartCall(0, words))
        assert (await stream.receive()).call == len(words)

    await link.connect(address, tls, talk)


@asynccontextmanager
async def tapped(address):
    """An address that relays to this one, and the bytes that have passed."""
    seen = bytearray()

    async def pipe(reader, writer):
        while data := await reader.read(2**16):
            seen.extend(data)
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(address.host, address.port)
        pipes = pipe(reader, far_writer), pipe(far_reader, writer)
        await asyncio.gather(*pipes, return_exceptions=True)

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield replace(address, port=server.sockets[0].getsockname()[1]), seen


def test_a_command_arrives_equal_and_shares_what_it_shared():
    lead_in = Encoding(text(0, 20), head=2)
    encoding = Encoding(text(1, 400), lead_in=lead_in)
    slices = [Shared(encoding, 8 * n, 8 * n + 8, 8 * n, "ferry", "boats") for n in range(40)]
    layout = Layout((*slices, Private(text(2, 5), 320)), drops_first_space=True)
    sampling = Sampling(max_tokens=3, seed=2**63 - 1, logit_bias={5: -1.5}, stop=("ø\0",))
    reuse = Reuse(tenant="Hestøy", anchor_ratio=0.2)
    first = prepare(Request(layout, sampling, reuse), empty_engine().info)
    sent = protocol.GenerateCommand([replace(first, choice=n) for n in range(8)], 2.5)

    table = protocol.encode_command(sent)
    got = protocol.decode_command(table)
    assert got == sent and got.requests[0].arrangement == first.arrangement
    assert len({(id(each.layout), id(each.sampling)) for each in got.requests}) == 1
    [shared] = {id(span.encoding): span.encoding for span in got.requests[0].layout.shared}.values()
    assert (shared.tokens, shared.lead_in.tokens) == (encoding.tokens, lead_in.tokens)
    assert table.count(msgspec.msgpack.encode(encoding.tokens)) == 1


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        (protocol.DropCommand([7], ""), "Expected `str`, got `int`"),
        (protocol.WarmCommand([], Sampling()), "Expected `Reuse`"),
        (Reuse(), "not a command"),
    ],
)
def test_a_command_of_the_wrong_types_is_not_read(command, fault):
    with pytest.raises((ValueError, msgspec.ValidationError), match=fault):
        protocol.decode_command(protocol.encode_command(command))


def test_a_pickle_is_not_loaded_and_fails_only_its_own_call(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    async def talk(stream):
        stream.send(protocol.StartCall(0, pickle.dumps(MakesFolder())))
        stream.send(protocol.StartCall(1, protocol.encode_command(protocol.PinOwnersCommand())))
        while not isinstance(message := await stream.receive(), protocol.CallResult):
            failed.append(isinstance(message, protocol.CallFailure))

    @on_rig(replicas=1)
    async def on_replica(rig):
        await link.connect(rig.addresses["r0"], None, talk)

    failed = []
    on_replica()
    assert sum(failed) == 1 and not (tmp_path / "made").exists()


async def test_a_message_may_be_larger_than_grpcs_default_limit():
    async with echoing() as (address, heard):
        await ask(address, words=bytes(20 * 2**20))
    assert len(heard) == 1


async def test_a_replica_hears_only_who_knows_its_secret_and_each_proof_once(monkeypatch):
    async with echoing() as (address, heard):
        with pytest.raises(ConnectionRefusedError, match="another secret"):
            await ask(replace(address, secret="stale"))
        monkeypatch.setattr(link.secrets, "token_hex", lambda _: "the same")
        await ask(address)
        with pytest.raises(ConnectionRefusedError):
            await ask(address)
    assert len(heard) == 1


async def test_an_ingress_says_nothing_to_who_lacks_the_secret(monkeypatch):
    proves = link._proves
    monkeypatch.setattr(link, "_proves", lambda *facts: "ingress" in facts or proves(*facts))
    async with echoing() as (address, heard):
        with pytest.raises(ConnectionRefusedError, match="doesn't know"):
            await ask(replace(address, secret="that of the port's last owner"))
    assert not heard


@pytest.mark.parametrize("encrypted", [False, True])
async def test_the_secret_never_crosses_and_with_tls_nor_does_the_text(encrypted, tmp_path):
    tls = tls_folder(tmp_path) if encrypted else None
    async with echoing(tls) as (address, _), tapped(address) as (relayed, seen):
        await ask(relayed, tls, b"the ferry leaves at noon")
    assert address.secret.encode() not in seen
    assert (b"the ferry leaves at noon" in seen) != encrypted


@pytest.mark.parametrize(
    ("replica", "ingress"),
    [
        ({"issuer": OTHER_AUTHORITY}, {}),
        ({}, {"issuer": OTHER_AUTHORITY}),
        ({"name": "other"}, {}),
        (EXPIRED, {}),
        ({}, EXPIRED),
        (None, {}),
        ({}, None),
    ],
)
async def test_a_wrong_certificate_or_none_is_refused(replica, ingress, tmp_path):
    theirs = None if replica is None else tls_folder(tmp_path / "replica", **replica)
    ours = None if ingress is None else tls_folder(tmp_path / "ingress", **ingress)
    async with echoing(theirs) as (address, heard):
        with pytest.raises(ConnectionRefusedError):
            await ask(address, ours)
    assert not heard


async def test_a_renewed_certificate_is_taken_up(tmp_path):
    async with echoing(tls_folder(tmp_path, **EXPIRED)) as (address, heard):
        await ask(address, tls_folder(tmp_path))
    assert len(heard) == 1


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "ca.crt").unlink(), "No such file.*ca.crt"),
        (lambda folder: (folder / "tls.key").write_text("key"), "PEM"),
        (lambda folder: shutil.copy(tls_folder(folder / "b") / "tls.key", folder), "MISMATCH"),
        (lambda folder: tls_folder(folder, name="other"), "(?i)hostname|peer name"),
        (lambda folder: tls_folder(folder, **EXPIRED), "expired"),
    ],
)
async def test_files_that_cant_work_are_refused_at_the_start(spoil, cause, tmp_path, caplog):
    ignore_closed_loops()
    await link.check_tls(tls_folder(tmp_path))
    assert not caplog.records
    spoil(tmp_path)
    with pytest.raises(ValueError, match=cause):
        await link.check_tls(tmp_path)


def test_answers_are_the_same_over_tls(tmp_path):
    @on_rig(replicas=0, tls=tls_folder(tmp_path))
    async def check(rig):
        await rig.add(tls=tmp_path)
        asked = rig.request(document(1), reuse=Reuse(anchor_ratio=0.2), logprobs=2)
        got, expected = await rig.answer(asked), rig.reference.generate(asked)
        assert replace(got, replica="") == expected

    check()


async def test_a_proxy_in_the_environment_is_not_used(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        place = f"127.0.0.1:{proxy.getsockname()[1]}"
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://{place}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY", place)
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", "127.0.0.0/8")
        async with echoing() as (address, _):
            await ask(address)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


async def test_a_replica_of_another_version_is_passed_over_and_named(caplog):
    ours = protocol.PROTOCOL_VERSION
    reason = f"the ingress speaks protocol version {ours} and the replica version {ours + 1}"
    router = RequestRouter("ttft", max_queue=8, wait_seconds=0.05)
    async with echoing() as (address, heard):
        router.update(listed := {"odd": replace(address, protocol=ours + 1)})
        with pytest.raises(ConnectionError, match=reason):
            await router.info()
        await until(lambda: not router._followers)
        router.update(listed)
        assert not router._followers and not heard
    backend = RoutedBackend(router, info := empty_engine().info)
    with pytest.raises(UnavailableError, match=f"replica odd won't be used: {reason}"):
        await anext(backend.generate([prepare(request(text(0, 3)), info)]))
    assert caplog.text.count(reason) == 1
