"""`affix collection`: manages a server's collections of documents."""

import argparse
import json
from pathlib import Path
from typing import Any

from affix.cluster.commands import remote
from affix.cluster.commands.corpus import add_reading_options
from affix.cluster.commands.sync import RemoteCollection, sync
from affix.utils.option_types import number
from affix.utils.sizes import format_size
from affix.utils.tables import escaped, table

_LIST_TIMEOUT = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, action, summary in (
        ("sync", sync, "send what has changed in a folder or a file, and remove what is gone"),
        ("list", _list, "list a server's collections, and how warm they are"),
        ("show", _show, "list a collection's documents, and where each is resident"),
        ("rm", _remove, "delete a collection, and its KV"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        if name != "list":
            command.add_argument("name", metavar="NAME")
        if name in ("list", "show"):
            command.add_argument("--json", action="store_true", help="print JSON, not a table")
        if name == "sync":
            _add_sync_arguments(command)
        remote.add_arguments(command)


def run(args: argparse.Namespace) -> int | None:
    status: int | None = args.action(args)
    return status


def _add_sync_arguments(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("source", type=Path, metavar="DIR", help="or one document, or JSON Lines, CSV or Parquet")
    add_reading_options(parser)
    add("--warm", action=switch, help="wait for the KV, or compute none (default: in idle time)")
    add = parser.add_argument_group("settings, which the collection keeps").add_argument
    add("--match", action=switch, help="make a document's text in any prompt its span")
    add("--pin", action=switch, help="hold its KV against eviction")
    add("--ttl", type=number(1e-3, 1e10), metavar="SECONDS", help="then delete it")
    add("--lead-in", type=Path, metavar="FILE", help="sample text to encode documents behind")
    add("--anchor-ratio", type=number(0, 1), metavar="R", help="for its prompts")
    add("--anchor-depth", type=number(0.1, 1), metavar="D", help="for its prompts")
    add("--cache-salt", metavar="SALT", help="warm or pin under this salt")


def _list(args: argparse.Namespace) -> None:
    collections = remote.call(args, "GET", "/v1/collections", _LIST_TIMEOUT)["data"]
    print(json.dumps(collections, indent=2) if args.json else _describe(collections))


def _show(args: argparse.Namespace) -> None:
    collection = RemoteCollection(args)
    summary, documents = collection.call("GET"), list(collection.documents())
    if args.json:
        print(json.dumps({"collection": summary, "documents": documents}, indent=2))
        return
    print(f"{_describe([summary])}\n")
    # Not a table, whose layout would take minutes for a corpus.
    print(f"{'ID':32}  {'TOKENS':>7}  {'RESIDENT':16}  DOCUMENT")
    for each in documents:
        resident = ",".join(each["resident"]) or "-"
        print(f"{each['id']}  {each['tokens']:7}  {resident:16}  {escaped(each['name'])}")


def _remove(args: argparse.Namespace) -> None:
    RemoteCollection(args).call("DELETE")
    print(f"Deleted {escaped(args.name)}.")


def _describe(collections: list[dict[str, Any]]) -> str:
    rows = [
        {
            "NAME": each["name"],
            "DOCUMENTS": each["documents"],
            "RESIDENT": each["resident"]["any"],
            "WARMING": each["warming"],
            "TOKENS": each["tokens"],
            "KV": format_size(each["kv_bytes"]),
            "MATCH": "yes" if each["match"] else "no",
            **remote.retention(each),
        }
        for each in collections
    ]
    warnings = [escaped(f"{c['name']}: {line}") for c in collections for line in c["warnings"]]
    return "\n".join([table(rows, "There are no collections."), *warnings])
