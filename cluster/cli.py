"""The `affix` command. A command's module is imported only once it is chosen."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

_COMMANDS = {
    "serve": ("affix.cluster.commands.serve", "serve a model over HTTP"),
    "demo": ("affix.cluster.commands.demo", "answer with and without reuse, and show both times"),
    "schema": ("affix.cluster.commands.schema", "check a PML schema, or manage a server's"),
    "collection": ("affix.cluster.commands.collection", "load documents into a server, to reuse"),
    "calibrate": ("affix.cluster.commands.calibrate", "bring reuse closer to full attention"),
    "status": ("affix.cluster.commands.status", "show a server's replicas and tiers"),
    "simulate": ("affix.cluster.commands.simulate", "replay a trace against cache policies"),
    "bench": ("affix.bench.cli", "measure speed"),
    "eval": ("affix.bench.quality.cli", "measure what reuse costs in quality"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError) as error:
        print(f"affix: {_one_line(error)}", file=sys.stderr)
        return 1


def _run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="affix",
        description="Serve language models, reusing the KV cache of shared text at any position.",
    )
    parser.add_argument("--version", action="version", version=f"affix {version('affix-serve')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            return module.run(command.parse_args(arguments[1:])) or 0
    parser.parse_args(arguments)
    parser.print_help(sys.stderr)
    return 2


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(line.strip() for line in str(error).splitlines()) or type(error).__name__
