"""`affix status`: a server's replicas and tiers, and what reuse has saved each tenant."""

import argparse
import json
from typing import Any

from affix.cluster.commands import remote
from affix.policies.routing.fleet import FALLBACK
from affix.utils.sizes import format_size
from affix.utils.tables import escaped, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print GET /v1/cluster as it is")


def run(args: argparse.Namespace) -> None:
    cluster = remote.call(args, "GET", "/v1/cluster")
    print(json.dumps(cluster, indent=2) if args.json else describe(cluster))


def describe(cluster: dict[str, Any]) -> str:
    model, cache = cluster["model"], cluster["cache"]
    sections = [
        f"{model['id']} on {model['device']} in {model['dtype']}, "
        f"with a context of {model['max_model_len']:,} tokens",
        table([_replica(replica) for replica in cluster["replicas"]], "No replica is up."),
        table([_tier(tier) for tier in cluster["tiers"]], "The host and disk tiers are off."),
    ]
    if len(ingresses := cluster["ingresses"]) > 1:
        sections.append(table([_ingress(ingress) for ingress in ingresses], ""))
    if faults := _policy_faults(cluster):
        sections.append("\n".join(faults))
    if queried := cache["queried_tokens"]:
        shares = (f"{tier} {hits / queried:.1%}" for tier, hits in cache["hit_tokens"].items())
        rate = f"{cache['hit_rate']:.1%} of {queried:,} prompt tokens were cached"
        sections.append(f"{rate}: {', '.join(shares)}")
    if tenants := cluster["tenants"]:
        sections.append(table([_tenant(tenant) for tenant in tenants], ""))
    return "\n\n".join(sections)


def _ingress(ingress: dict[str, Any]) -> dict[str, object]:
    return {
        "INGRESS": ingress["id"] + (" (reconciler)" if ingress["reconciler"] else ""),
        "HOST": ingress["host"],
        "PID": ingress["pid"],
    }


def _tenant(tenant: dict[str, Any]) -> dict[str, object]:
    return {
        "TENANT": tenant["tenant"] or "(default)",
        "PROMPT TOKENS": f"{tenant['prompt_tokens']:,}",
        "FROM SPANS": f"{tenant['span_hit_tokens']:,}",
        "FROM PREFIXES": f"{tenant['prefix_hit_tokens']:,}",
        "PREFILL SAVED": f"{tenant['prefill_seconds_saved']:,.1f} s",
        "--discover WOULD SAVE": f"{tenant['discoverable_tokens']:,} tokens",
    }


def _replica(replica: dict[str, Any]) -> dict[str, object]:
    pages = replica["pages"]
    others = {
        f"{name.replace('_', ' ').upper()} IN USE": f"{pool['in_use']} of {pool['total']}"
        for name in ("thin_pages", "state_slots")
        if (pool := replica.get(name))
    }
    return {
        "REPLICA": replica["id"],
        "NODE": replica["node"][:12],
        "PID": replica["pid"],
        "RUNNING": replica["running"],
        "WAITING": replica["waiting"],
        "PAGES": pages["total"],
        "IN USE": pages["in_use"],
        "CACHED": pages["cached"],
        "FREE": pages["free"],
        **others,
        "SPANS": len(replica["spans"]),
        "POLICY": _policy(replica),
    }


def _tier(tier: dict[str, Any]) -> dict[str, object]:
    return {
        "TIER": tier["tier"] + (" (failing)" if tier["failing"] else ""),
        "NODE": tier["node"][:12],
        "USED": format_size(tier["used_bytes"]),
        "CAPACITY": format_size(tier["capacity_bytes"]),
        "PINNED": format_size(tier["pinned_bytes"]),
        **{name.upper(): tier[name] for name in ("entries", "hits", "evictions", "errors")},
        "POLICY": _policy(tier),
    }


def _policy(holder: dict[str, Any]) -> str:
    eviction = holder["eviction"]
    return str(eviction["policy"]) + (" (fallback)" if eviction["error"] else "")


def _policy_faults(cluster: dict[str, Any]) -> list[str]:
    holders = {f"The device of replica {each['id']}": each for each in cluster["replicas"]}
    holders |= {f"The {t['tier']} tier of node {t['node'][:12]}": t for t in cluster["tiers"]}
    faults = [
        escaped(f"{name} fell back from {eviction['configured']} to LRU: {eviction['error']}")
        for name, holder in holders.items()
        if (eviction := holder["eviction"])["error"]
    ]
    if routed := cluster["routing"].get(FALLBACK):
        faults.append(f"The router fell back to least-loaded {routed:,} requests ago: see the log.")
    return faults
