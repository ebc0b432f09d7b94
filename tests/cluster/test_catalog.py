"""The catalog over a real registry and engine. Two catalogs stand for two ingresses."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack

import pytest

from affix.actors.registry.interface import StoredResponse
from affix.cluster.catalog import registry_mirror
from affix.cluster.catalog.collections import Edit
from affix.cluster.catalog.rows import NotFoundError
from affix.cluster.catalog.write_options import Precondition, PreconditionError, etag
from affix.cluster.routing.interface import UnavailableError
from affix.engine import Reuse
from affix.engine.errors import RequestError
from affix.engine.text.parts import Part, span_id
from affix.pml import PMLError, parse_schema
from support.catalog_rig import LIMA, OSLO, Rig, until
from support.redis_server import RedisServer

pytestmark = pytest.mark.anyio


def schema(*texts):
    modules = (f'<module name="m{number}">{text}</module>' for number, text in enumerate(texts))
    return f'<schema name="trips">{"".join(modules)}</schema>'


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rig(tmp_path):
    async with AsyncExitStack() as stack:
        rig = Rig(stack, tmp_path)
        await rig.restart()
        yield rig


async def parts(catalog, tenant, id):
    return {id: (await catalog.view(tenant)).by_id(id).part}


async def test_a_change_is_seen_by_the_next_request_on_another_ingress(rig):
    one, two = rig.catalog(), rig.catalog()
    await one.put_schema("", "trips", schema(OSLO).encode("utf-16"))
    parsed = await two.schema("", "trips")
    assert parsed == parse_schema(schema(OSLO))
    await one.put_span("", LIMA)
    assert await two.schema("", "trips") is parsed
    await one.put_schema("", "trips", schema(LIMA))
    assert await two.schema("", "trips") == parse_schema(schema(LIMA))
    await one.delete("", "schema", "trips")
    with pytest.raises(NotFoundError, match="no schema 'trips'"):
        await two.schema("", "trips")
    with pytest.raises(NotFoundError):
        await two.delete("", "schema", "trips")


@pytest.mark.parametrize("after_an_outage", [False, True])
@pytest.mark.parametrize("match", [True, False])
async def test_a_tenants_first_text_is_matched_by_the_next_request_on_another_ingress(
    rig, match, after_an_outage, monkeypatch
):
    monkeypatch.setattr(registry_mirror, "OUTAGE_PATIENCE_SECONDS", 60)
    one, two = rig.catalog(), rig.catalog(interval=600)
    assert (await two.view("acme")).matcher(everything=not match) is None
    two._rows._reachable = not after_an_outage
    await one.collections.put("acme", "c", Edit({"d": OSLO + LIMA}, settings={"match": match}))
    matcher = (await two.view("acme")).matcher(everything=not match)
    assert [start for start, _ in matcher(f"See: {OSLO}{LIMA}")] == [5]


async def test_no_tenant_fills_redis_for_the_others(rig, tmp_path, caplog):
    async def fill(tenant):
        names = iter(range(1000))

        async def write():
            for name in names:
                texts = {str(n): f"{name} {n} {'é' * 1000}" for n in range(10)}
                await catalog.collections.put(tenant, str(name), Edit(texts))

        for error in await asyncio.gather(*(write() for _ in range(8)), return_exceptions=True):
            assert isinstance(error, RequestError) and "registry is full" in str(error)

    async def keep(tenant, id):
        response = StoredResponse(id, "", "x" * 100_000, "{}")
        assert await catalog.storage.keep(tenant, response, [], 600, 1 << 30)

    with RedisServer(tmp_path, maxmemory="10mb", appendfsync="no") as redis:
        catalog = rig.catalog(redis.url, interval=600)
        await keep("modest", "only")
        for number in range(150):
            await keep("talker", str(number))
        assert await catalog.storage.find("talker", "149")
        await fill("greedy")
        assert "full for tenant 'greedy'" in caplog.text
        assert len(await catalog.list("greedy", "collection")) > 20
        await catalog.put_span("modest", OSLO)
        assert await catalog.storage.find("modest", "only")
        assert redis.command("INFO", "memory")["used_memory"] < 10 << 20
        await catalog.storage.tidy()
        assert not catalog.storage.full

        redis.command("CONFIG", "SET", "maxmemory", "2mb")
        await catalog.storage.tidy()
        assert catalog.storage.full and "the registry is full:" in caplog.text
        await catalog.collections.update("greedy", "0", Edit(remove=["0"]))
        await catalog.delete("greedy", "collection", "1")
        await catalog.delete_response("modest", "only")
        assert "1" not in [row.name for row in await catalog.list("greedy", "collection")]


async def test_concurrent_writes_from_two_ingresses_all_land(rig):
    catalogs = rig.catalog(), rig.catalog()
    rows = await asyncio.gather(*(catalogs[n % 2].put_span("", f"text {n}") for n in range(30)))
    for catalog in catalogs:
        assert await catalog.list("", "span") == sorted(rows, key=lambda row: row.name)


def overtake(rig, other_write):
    """Lets another ingress write while the next write is warming, after its first look."""

    async def warm(*arguments):
        del rig.warm
        await other_write()
        await rig.backend.warm(*arguments)

    rig.warm = warm


async def test_a_condition_holds_against_a_write_on_another_ingress(rig):
    one, two = rig.catalog(), rig.catalog()
    seen = Precondition(match=frozenset({etag(await one.put_schema("", "trips", schema(OSLO)))}))
    overtake(rig, lambda: two.put_schema("", "trips", schema(LIMA), only_if=seen))
    with pytest.raises(PreconditionError, match="was changed"):
        await one.put_schema("", "trips", schema("Lost."), warm=True, only_if=seen)
    assert (await one.get("", "schema", "trips")).text == schema(LIMA)


async def test_an_update_keeps_the_text_that_another_ingress_wrote_meanwhile(rig):
    one, two = rig.catalog(), rig.catalog()
    await one.put_schema("", "trips", schema(OSLO))
    overtake(rig, lambda: two.put_schema("", "trips", schema(LIMA)))
    await one.update("", "schema", "trips", ttl=600, warm=True)
    row = await two.get("", "schema", "trips")
    assert row.text == schema(LIMA) and row.expires


async def test_tenants_see_only_their_own(rig):
    catalog = rig.catalog()
    row = await catalog.put_span("acme", OSLO)
    assert await parts(catalog, "acme", row.name) == {row.name: Part(OSLO, span=True)}
    assert await catalog.list("other", "span") == []
    with pytest.raises(NotFoundError):
        await parts(catalog, "other", row.name)


async def test_a_text_leads_to_the_row_that_the_matcher_takes(rig):
    one, two, text = rig.catalog(), rig.catalog(), OSLO + LIMA
    await one.put_schema("", "trips", schema(LIMA))
    await one.put_span("", f" {OSLO}")
    await one.collections.put("", "a", Edit({"plain": text}))
    await one.collections.put("", "b", Edit({"found": text}, settings={"match": True}))
    view = await two.view("")
    assert view.by_text(f" {OSLO}").row.text == f" {OSLO}"
    assert view.by_text(LIMA) is (await two.view("other")).by_text(text) is None
    matcher = view.matcher()
    assert list(matcher(text)) and [*matcher.found.values()] == [view.by_text(f"{text}\n")]
    assert view.known([span_id(text), "unknown"]) == (span_id(text),)


async def test_bad_declarations_change_nothing(rig, monkeypatch):
    catalog = rig.catalog()
    good = await catalog.put_schema("", "trips", schema(OSLO))
    with pytest.raises(PMLError):
        await catalog.put_schema("", "trips", "<schema><module></schema>")
    with pytest.raises(PMLError, match="valid name"):
        await catalog.put_schema("", "two\nlines", schema(OSLO))
    with pytest.raises(RequestError, match="5000 tokens"):
        await catalog.put_span("", "x" * 5000)
    for ttl in (0, -1, float("nan"), float("inf")):
        with pytest.raises(RequestError, match="ttl"):
            await catalog.put_span("", OSLO, ttl=ttl)
    monkeypatch.setattr(registry_mirror, "MAX_ROWS_PER_TENANT", 1)
    with pytest.raises(RequestError, match="delete some"):
        await catalog.put_span("", OSLO)
    assert await catalog.list("", "schema") + await catalog.list("", "span") == [good]


async def test_kv_goes_with_the_last_thing_that_declares_it(rig):
    catalog = rig.catalog()
    both = await catalog.put_schema("", "trips", schema(OSLO, LIMA), warm=True)
    oslo = await catalog.put_span("", OSLO)
    assert await rig.holds_everywhere(both.span_ids)
    await catalog.put_schema("", "trips", schema("Something else."))
    await until(rig.holds_everywhere, [oslo.name])
    await catalog.delete("", "span", oslo.name)
    await until(rig.holds_everywhere, [])
    assert not list(rig.folder.rglob("*.arrow"))


async def test_a_drop_that_fails_is_repeated(rig):
    async def refuse(span_ids, tenant):
        raise UnavailableError("restarting")

    catalog = rig.catalog()
    row = await catalog.put_span("", OSLO, warm=True)
    rig.drop = refuse
    await catalog.delete("", "span", row.name)
    assert await rig.holds_everywhere([row.name])
    del rig.drop
    await until(rig.holds_everywhere, [])


async def test_ttl_ends_a_span_with_its_pin_unless_it_is_cleared(rig):
    catalog = rig.catalog()
    brief = await catalog.put_span("", OSLO, ttl=3600, pin=True)
    kept = await catalog.put_span("", LIMA, ttl=3600, warm=True)
    assert kept.expires == pytest.approx(time.time() + 3600, abs=60)
    assert (await catalog.update("", "span", kept.name, warm=True)).expires == kept.expires
    assert (await catalog.update("", "span", kept.name, ttl=None)).expires is None
    assert (await catalog.update("", "span", brief.name, ttl=0.01)).pinned
    await until(rig.holds_everywhere, [kept.name])
    assert [row.name for row in await catalog.list("", "span")] == [kept.name]
    assert await rig.pinned_bytes() == 0


async def test_a_pin_beyond_the_budget_is_refused_and_the_old_one_stays(rig):
    await rig.restart(host=200 * rig.engine.info.kv_bytes_per_token)
    catalog = rig.catalog()
    row = await catalog.put_schema("", "trips", schema(OSLO), pin=True)
    pinned = await rig.pinned_bytes()
    with pytest.raises(RequestError, match="budget"):
        await catalog.put_span("", "x" * 300, pin=True)
    with pytest.raises(RequestError, match="budget"):
        await catalog.put_schema("", "trips", schema("x" * 300))
    assert await catalog.list("", "schema") + await catalog.list("", "span") == [row]
    assert await rig.pinned_bytes() == pinned > 0


async def test_each_salt_is_pinned_and_all_are_lifted(rig):
    catalog = rig.catalog()
    row = await catalog.put_span("", OSLO, pin=True, salt="a")
    once = await rig.pinned_bytes()
    await catalog.put_span("", OSLO, pin=True, salt="b")
    await catalog.put_span("", OSLO)
    assert await rig.pinned_bytes() == 2 * once > 0
    await catalog.update("", "span", row.name, pin=False)
    assert await rig.pinned_bytes() == 0


async def test_pins_come_back_after_a_restart_of_the_store_or_of_everything(rig):
    catalog = rig.catalog()
    row = await catalog.put_span("acme", OSLO, pin=True, salt="a")
    await catalog.put_span("acme", LIMA, warm=True)
    await catalog.restore_pins()
    await rig.restart()
    await until(rig.pinned_bytes)
    await catalog.close()
    await rig.restart()
    rig.catalog().start()
    await until(rig.pinned_bytes)
    await until(rig.holds_everywhere, [row.name])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_known_rows_keep_serving_while_redis_is_down(rig, tmp_path, fault, monkeypatch):
    monkeypatch.setattr(registry_mirror, "READ_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr("affix.actors.registry.redis_client._TIMEOUT_SECONDS", 1.0)
    with RedisServer(tmp_path) as redis:
        writer, reader = rig.catalog(redis.url), rig.catalog(redis.url)
        row = await writer.put_span("", OSLO)
        await writer.put_schema("", "trips", schema(LIMA))
        await reader.list("", "span")
        redis.process.send_signal(fault)

        assert await reader.schema("", "trips") == parse_schema(schema(LIMA))
        assert await parts(reader, "", row.name) == {row.name: Part(OSLO, span=True)}
        assert (await reader.view("")).by_text(OSLO).row == row
        refused = await asyncio.gather(
            writer.put_span("", LIMA),
            writer.delete("", "span", row.name),
            reader.schema("", "unknown"),
            return_exceptions=True,
        )
        assert {type(error) for error in refused} == {UnavailableError}

        redis.kill()
        redis.start()
        monkeypatch.setattr(registry_mirror, "OUTAGE_PATIENCE_SECONDS", 60)
        monkeypatch.setattr(registry_mirror, "READ_PATIENCE_SECONDS", 60)
        later = await writer.put_span("", LIMA + OSLO)
        assert await parts(reader, "", later.name) == {later.name: Part(LIMA + OSLO, span=True)}


@pytest.mark.parametrize("ending", ["expires", "is deleted", "is unpinned"])
async def test_a_pin_is_released_by_an_ingress_that_never_applied_it(rig, ending, monkeypatch):
    first = rig.catalog()
    row = await first.put_span("", OSLO, pin=True, ttl=3600)
    await first.close()
    second = rig.catalog()
    monkeypatch.setattr(second, "start", lambda: None)
    if ending == "expires":
        monkeypatch.setattr(time, "time", lambda: row.expires + 1)
        await second.expire()
    elif ending == "is deleted":
        await second.delete("", "span", row.name)
    else:
        await second.update("", "span", row.name, pin=False)
    await rig.backend.warm(await second.spans(row), Reuse())
    assert await rig.pinned_bytes() == 0


async def test_a_refused_schema_leaves_no_parse_behind(rig):
    catalog = rig.catalog()
    with pytest.raises(RequestError, match="budget"):
        await catalog.put_schema("", "trips", schema(OSLO * 100, LIMA * 100), pin=True)
    assert (len(catalog._parsed), rig.engine.prompts._schemas.weight) == (0, 0)
