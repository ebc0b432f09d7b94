"""`affix serve`, with a flag for each setting."""

import argparse
import contextlib
import time
from typing import Literal, cast, get_args, get_origin

from affix.cluster.launch.settings import (
    Count,
    File,
    Folder,
    Modules,
    Names,
    Seconds,
    Settings,
    Size,
    Ttl,
    flag,
)
from affix.utils.sizes import format_size

_METAVARS: dict[object, str] = {Count: "N", int: "N", float: "N", Seconds: "SECONDS", Size: "SIZE"}
_METAVARS |= {Ttl: "SECONDS", File: "FILE", Folder: "DIR", Names: "A,B"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each option is also a variable: --host-cache is AFFIX_HOST_CACHE."
    for name, field in Settings.model_fields.items():
        kind, help = Settings.__annotations__[name], str(field.description)
        kind = get_args(kind)[0] if field.default is None else kind
        metavar = _METAVARS.get(kind, name.rpartition("_")[2].upper())
        if cast(object, get_origin(kind)) is Literal:
            metavar = "|".join(get_args(kind))
        if field.default:
            help += f" (default: {format_size(field.default) if kind is Size else field.default})"
        if name == "model":
            parser.add_argument(name, nargs="?", metavar=metavar, help=help)
        elif kind is Modules:
            parser.add_argument(
                flag(name), nargs="+", action="extend", metavar="NAME=PATH", help=help
            )
        elif kind is bool:
            parser.add_argument(flag(name), action="store_const", const=True, help=help)
        else:
            parser.add_argument(flag(name), metavar=metavar, help=help)


def run(args: argparse.Namespace) -> None:
    settings = Settings.load(vars(args))

    from affix.cluster.launch.server import running_server

    with running_server(settings), contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
