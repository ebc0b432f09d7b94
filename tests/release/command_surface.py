"""The `affix` command's subcommands and flags, the settings, the variables and policy names."""

import argparse
import contextlib
import dataclasses
import importlib
import io
import json
import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

from release import snapshots

_NONSENSE = "no-such-choice"
_VALUES = ("7", "0.5", "2GiB", "a,b", "name", "true", "false")
_SPELLINGS = ("prefix-only", "schema-aware", "warning", "yes")
"""Choices that no help text shows."""


def take():
    without_ours = {name: value for name, value in os.environ.items() if "AFFIX_" not in name}
    with patch.dict(os.environ, without_ours, clear=True):
        parsers = dict(_parsers(_main(), ()))
        words = _words(parsers.values())
        commands = {" ".join(("affix", *path)): describe(p, words) for path, p in parsers.items()}
        policies = _policies(_words([parsers["simulate",]]))
        return commands | _settings(words) | _variables() | policies


def run(*arguments):
    """Runs the `affix` command in this process, and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert _main()([str(argument) for argument in arguments]) == 0
    return output.getvalue()


def describe(parser, words=()):
    """`words` are tried on each flag whose reader takes only certain words."""
    actions = [action for action in parser._actions if action.nargs != argparse.REMAINDER]
    arguments = [action for action in actions if not action.option_strings]
    if _subcommands(parser):
        arguments = []
    members = {f"argument {place}": _action(a, words) for place, a in enumerate(arguments, 1)}
    members |= {flag: _action(a, words) for a in actions for flag in a.option_strings}
    required = [f"argument {place}" for place, a in enumerate(arguments, 1) if a.required]
    required += [max(a.option_strings, key=len) for a in actions if a.option_strings and a.required]
    return {"required": required, "members": members}


def _main():
    (script,) = set(entry_points(group="console_scripts", name="affix"))
    return script.load()


def _parsers(main, path):
    """A command builds its parser only once it is chosen, so each is asked for its help."""
    with (
        patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main([*path, "--help"])
    parser = print_help.call_args.args[0]
    yield path, parser
    for name in _subcommands(parser):
        yield from _parsers(main, (*path, name))


def _subcommands(parser):
    arguments = [action for action in parser._actions if not action.option_strings]
    delegates = any(a.nargs in (argparse.PARSER, argparse.REMAINDER) for a in arguments)
    return list(arguments[0].choices) if delegates else []


def _action(action, words):
    if action.nargs == 0:
        return {"takes": "nothing"}
    aspects = {"takes": action.nargs or "one"}
    if action.default is not None:
        aspects["default"] = snapshots.plain(action.default)
    if isinstance(action, argparse._AppendAction):
        aspects["repeats"] = True
    if action.choices:
        aspects["choices"] = list(action.choices)
    elif action.type and (choices := _choices(action.type, words)):
        aspects["choices"] = choices
    return aspects


def _words(parsers):
    """Whatever may be a choice: the words of today's help, and those that a release took."""
    actions = [action for parser in parsers for action in parser._actions]
    text = " ".join(f"{action.help} {action.default}" for action in actions)
    for path in snapshots.FOLDER.glob("*/commands.json"):
        text += " ".join(re.findall(r'"choices": \[.*?\]', path.read_text(encoding="utf-8")))
    return sorted({*re.findall(r"\b[a-z][a-z0-9-]*", text), *_SPELLINGS})


def _choices(read, words):
    return [] if _accepts(read, _NONSENSE) else [word for word in words if _accepts(read, word)]


def _accepts(read, word):
    try:
        read(word)
    except (ValueError, LookupError, OSError, argparse.ArgumentTypeError):
        return False
    return True


def _settings(words):
    """Each is an argument of the Serve application, and a variable."""
    from affix.cluster.settings import Settings

    surface = {}
    for field in dataclasses.fields(Settings):
        name, variable = field.name, f"AFFIX_{field.name.upper()}"

        def by_argument(text, name=name):
            return Settings.load({name: text}, {})

        def by_variable(text, variable=variable):
            return Settings.load({}, {variable: text})

        values = [value for value in _VALUES if _accepts(by_argument, value)]
        choices = _choices(by_argument, words)
        surface[f"setting {name}"] = {
            "default": snapshots.plain(getattr(Settings.load({}, {}), name)),
            "accepts": values,
            "choices": choices,
        }
        if all(by_variable(text) == by_argument(text) for text in values + choices):
            surface[f"variable {variable}"] = {}
    return surface


def _variables():
    """Those that the source reads by name."""
    packages = ("bench", "cluster", "engine", "pml")
    folders = (Path(importlib.import_module(f"affix.{name}").__file__).parent for name in packages)
    source = "".join(path.read_text("utf-8") for folder in folders for path in folder.rglob("*.py"))
    names = re.findall(r'(?:environ(?:\.get)?|getenv)[(\[]\s*"((?:AFFIX|XDG)_\w+|CC)"', source)
    return {f"variable {name}": {} for name in sorted(names)}


def _policies(words):
    from affix.policies.routing import make_router
    from affix.policies.simulator import Case, generate, replay

    trace = generate("rag", requests=2)
    readers = {
        "eviction policies": lambda name: replay(trace, Case(name, 100)),
        "routing policies": make_router,
        "trace generators": lambda name: generate(name, requests=1),
    }
    surface = {kind: {"choices": _choices(read, words)} for kind, read in readers.items()}
    [result, *_] = json.loads(run("simulate", "rag", "--requests", 2, "--replicas", 2, "--json"))
    return surface | {"affix simulate --json": {"fields": sorted(result)}}
