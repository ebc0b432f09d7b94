"""`affix schema`: checks a PML schema against a model, and manages a server's schemas."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from affix.cluster.commands import remote
from affix.engine.models.spec import DEFAULT_MODEL
from affix.pml import PMLError, Schema, decode, load_schema, parse_schema, to_pml
from affix.utils.sizes import format_size
from affix.utils.tables import table

_WARM_TIMEOUT = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    added = {}
    for name, action, summary in (
        ("check", _check, "print each module's tokens, positions and KV bytes; loads no weights"),
        ("add", _add, "send a schema to a server, replacing any of its name"),
        ("list", _list, "list a server's schemas"),
        ("show", _show, "print a schema's PML"),
        ("rm", _remove, "delete a schema, and its KV"),
    ):
        added[name] = commands.add_parser(name, help=summary, description=summary)
        added[name].set_defaults(action=action)
    for name in ("check", "add"):
        added[name].add_argument("file", type=Path, metavar="FILE")
        added[name].add_argument("--name", help="overrides the name in the file")
    for name in ("show", "rm"):
        added[name].add_argument("name", metavar="NAME")
    for name in ("check", "list"):
        added[name].add_argument("--json", action="store_true", help="print JSON, not a table")
    for name in ("add", "list", "show", "rm"):
        remote.add_arguments(added[name])
    for option, default in (("model", DEFAULT_MODEL), ("revision", None), ("dtype", "auto")):
        default = os.environ.get(f"AFFIX_{option.upper()}") or default
        added["check"].add_argument(f"--{option}", default=default, help="as for `affix serve`")
    added["add"].add_argument("--warm", action="store_true", help="wait until it is encoded")
    added["add"].add_argument(
        "--pin", action="store_true", default=None, help="hold its KV against eviction"
    )
    added["add"].add_argument("--ttl", type=float, metavar="SECONDS", help="delete it after this")
    added["add"].add_argument("--cache-salt", metavar="SALT", help="warm or pin under this salt")


def run(args: argparse.Namespace) -> None:
    # UTF-8 whatever the locale, so that `show > FILE` writes a schema that reads back.
    sys.stdout.buffer.write(f"{args.action(args)}\n".encode())


def _check(args: argparse.Namespace) -> str:
    result = _measure(_load(args), args)
    return json.dumps(result, indent=2, ensure_ascii=False) if args.json else _describe(result)


def _measure(schema: Schema, args: argparse.Namespace) -> dict[str, Any]:
    # These take seconds to import, which a typo in the file shouldn't wait for.
    from affix.engine.models.checkpoint import inspect_model
    from affix.engine.models.hardware import resolve_device, resolve_dtype
    from affix.engine.text.builder import PromptBuilder
    from affix.engine.text.schemas.compiled import report

    spec = inspect_model(args.model, args.revision)
    dtype = resolve_dtype(args.dtype, resolve_device("auto"), spec)
    token_bytes = spec.kv_shape(dtype).bytes_per_token
    compiled = PromptBuilder(spec).compile(schema)
    modules = report(compiled)
    stored = {module.span_id: module.stored_tokens for module in modules}
    return {
        "name": schema.name,
        "model": args.model,
        "dtype": dtype,
        "positions": compiled.positions.end,
        "max_positions": spec.max_positions,
        "stored_bytes": sum(stored.values()) * token_bytes,
        "modules": [
            asdict(module) | {"kv_bytes": module.tokens * token_bytes if module.span_id else 0}
            for module in modules
        ],
        "warnings": compiled.warnings,
    }


def _describe(result: dict[str, Any]) -> str:
    rows = [
        {
            "MODULE": module["name"],
            "TOKENS": module["tokens"],
            "POSITIONS": f"{module['start']}-{module['end'] - 1}"
            if module["end"] > module["start"]
            else "",
            "KV": format_size(module["kv_bytes"]),
            "NOTES": "; ".join(module["notes"]),
        }
        for module in result["modules"]
    ]
    used, context = result["positions"], result["max_positions"]
    summary = (
        f"Schema {result['name']} takes {used:,} of the model's {context:,} positions.\n"
        f"With heads and stand-ins, it stores {format_size(result['stored_bytes'])} of KV "
        f"in {result['dtype']}."
    )
    if used >= context:
        summary += '\nThat is too long for positions "schema"; "packed" prompts may still fit.'
    return f"{table(rows, 'The schema is empty.')}\n\n{summary}"


def _add(args: argparse.Namespace) -> str:
    schema = _load(args)
    try:
        source = decode(args.file.read_bytes())
        parse_schema(source, schema.name)
    except PMLError:
        source = to_pml(schema)  # It has `src`, so send it with the files written in.
    options = {"warm": args.warm, "pin": args.pin, "ttl": args.ttl, "cache_salt": args.cache_salt}
    params = {name: value for name, value in options.items() if value is not None}
    added = remote.call(
        args, "PUT", _path(schema.name), timeout=_WARM_TIMEOUT, content=source, params=params
    )
    return f"Added {added['name']}: {len(added['spans'])} spans, {added['tokens']:,} tokens."


def _list(args: argparse.Namespace) -> str:
    schemas = remote.call(args, "GET", "/v1/schemas")["data"]
    rows = [
        {
            "NAME": schema["name"],
            "SPANS": len(schema["spans"]),
            "TOKENS": schema["tokens"],
            **remote.retention(schema),
        }
        for schema in schemas
    ]
    return json.dumps(schemas, indent=2) if args.json else table(rows, "There are no schemas.")


def _show(args: argparse.Namespace) -> str:
    return str(remote.call(args, "GET", _path(args.name))["source"]).rstrip("\n")


def _remove(args: argparse.Namespace) -> str:
    remote.call(args, "DELETE", _path(args.name))
    return f"Deleted {args.name}."


def _load(args: argparse.Namespace) -> Schema:
    try:
        schema = load_schema(args.file, args.name)
    except PMLError as error:
        raise ValueError(f"{args.file}: {error}") from None
    for warning in schema.warnings:
        print(f"warning: {args.file}: {warning}", file=sys.stderr)
    return schema


def _path(name: str) -> str:
    return remote.path_to("schema", name)
