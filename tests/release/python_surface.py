"""The names in each package's `__all__`, their signatures, and the classes that they lead to."""

import dataclasses
import functools
import importlib
import inspect
import sys
import typing
from contextlib import suppress
from pathlib import Path

from release.snapshots import plain

_PACKAGES = ("actors", "bench", "cluster", "engine", "kvstore", "pml", "policies")
_DOCUMENTED_MODULES = ("affix.cluster.application",)
_PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__str__"}
# These members are pinned, but what they give is the engine's machinery, which no page shows.
_OPAQUE = {"compile", "compiled", "load", "places", "read_files", "resident", "spec", "template"}


def take(model):
    from affix.engine import Engine
    from affix.pml import PMLError, ServerError, prompt
    from affix.policies import make_policy
    from affix.policies.routing import Fleet, make_router

    def greeting():
        "Hello."

    with Engine(model, device="cpu", dtype="float32", device_cache=1 << 20) as engine:
        examples = [engine, engine.prompts, prompt(greeting), Fleet(make_router("ttft"))]
        examples += [PMLError("why"), ServerError("why", 400)]
        surface = describe(_exported(), examples)
    # The base class is abstract, so only a subclass shows this attribute.
    if hasattr(make_policy("lru", 1), "capacity"):
        surface["affix.policies.EvictionPolicy"]["members"]["capacity"] = {"kind": "attribute"}
    return surface


def describe(exported, examples=(), package="affix"):
    """`examples` are instances, which show the attributes that their `__init__` sets."""
    return _Walk(exported, examples, package).surface


def _exported():
    found = {}
    for name in (*_packages(), *_DOCUMENTED_MODULES):
        module = importlib.import_module(name)
        exports = getattr(module, "__all__", ())
        found |= {f"{name}.{export}": getattr(module, export) for export in exports}
    return found


def _packages():
    for package in _PACKAGES:
        folder = Path(importlib.import_module(f"affix.{package}").__file__).parent
        for path in sorted(folder.rglob("__init__.py")):
            yield ".".join(("affix", package, *path.parent.relative_to(folder).parts))


class _Walk:
    def __init__(self, exported, examples, package):
        self._package = package
        self._examples = {type(example): example for example in examples}
        self._names = {value: name for name, value in exported.items() if inspect.isclass(value)}
        self.surface = {}
        for name, value in exported.items():
            if inspect.isclass(value):
                self.surface[name] = _signature(value) | _duties(value) | self._class(value)
            elif typing.get_origin(value):
                self.surface[name] = {"kind": "type alias"}
            elif callable(value):
                self.surface[name] = self._function(value)
            else:
                self.surface[name] = {"value": plain(value)}

    def _class(self, cls):
        bases = [base for base in cls.__mro__[1:-1] if base.__module__ == "builtins"]
        return _filled(
            bases=[base.__name__ for base in bases],
            unpacks_as=", ".join(getattr(cls, "_fields", ())),
            members=dict(self._members(cls)),
        )

    def _members(self, cls):
        hints = _hints(cls)
        if example := self._examples.get(cls):
            hints = {name: type(value) for name, value in vars(example).items()} | hints
        defined = {}
        for base in filter(self._is_ours, reversed(cls.__mro__)):
            defined |= vars(base)
        for name in sorted(defined.keys() | hints.keys()):
            if name.startswith("_") and name not in _PROTOCOLS:
                continue
            member, follow = defined.get(name), name not in _OPAQUE
            if isinstance(member, staticmethod | classmethod):
                yield name, self._function(getattr(cls, name), follow)
            elif inspect.isroutine(member) and not _getter(member) and name not in hints:
                yield name, self._function(getattr(cls, name), follow, skip=1)
            else:
                hint = _hints(_getter(member)).get("return") if _getter(member) else hints.get(name)
                yield name, {"kind": "attribute"} | self._gives(hint if follow else None)

    def _function(self, function, follow=True, skip=0):
        kind = "async function" if inspect.iscoroutinefunction(function) else "function"
        result = _hints(function).get("return") if follow else None
        return {"kind": kind} | _signature(function, skip) | self._gives(result)

    def _gives(self, hint):
        leaves = list(_leaves(hint))
        classes = [leaf for leaf in leaves if inspect.isclass(leaf) and self._is_ours(leaf)]
        return _filled(
            gives=sorted(set(map(self._name, classes))),
            choices=[leaf for leaf in leaves if isinstance(leaf, str)],
        )

    def _name(self, cls):
        if cls not in self._names:
            name = self._names[cls] = f"<{cls.__module__}.{cls.__qualname__}>"
            self.surface[name] = self._class(cls)
        return self._names[cls]

    def _is_ours(self, cls):
        return cls.__module__.partition(".")[0] == self._package


def _signature(target, skip=0):
    try:
        parameters = list(inspect.signature(target).parameters.values())[skip:]
    except ValueError:  # An exception with the built-in constructor.
        return {"positional": ["*"]}
    positional, keywords, required, defaults = [], [], [], {}
    for parameter in parameters:
        name, kind = parameter.name, parameter.kind
        if kind is parameter.VAR_POSITIONAL:
            positional.append("*")
        elif kind is parameter.VAR_KEYWORD:
            keywords.append("**")
        elif not name.startswith("_"):
            positional += [name] if kind is not parameter.KEYWORD_ONLY else []
            keywords += [name] if kind is not parameter.POSITIONAL_ONLY else []
            if parameter.default is parameter.empty:
                required.append(name)
            else:
                defaults[name] = plain(parameter.default)
    defaults |= {name: value for name, value in _made_defaults(target) if name in defaults}
    return _filled(positional=positional, keywords=keywords, required=required, defaults=defaults)


def _made_defaults(target):
    for field in dataclasses.fields(target) if dataclasses.is_dataclass(target) else ():
        if field.default_factory is not dataclasses.MISSING:
            first, second = plain(field.default_factory()), plain(field.default_factory())
            yield field.name, first if first == second else "new each time"


def _duties(cls):
    """What a user's subclass, or stand-in for a protocol, has to define."""
    names = set(getattr(cls, "__abstractmethods__", ()))
    if typing.Protocol in cls.__bases__:
        names |= {name for name in (*vars(cls), *_hints(cls)) if not name.startswith("_")}
    return _filled(must_define=sorted(names))


def _getter(member):
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else None


def _hints(target):
    with suppress(NameError):
        return typing.get_type_hints(target)
    # Some names are imported only for the type checker.
    modules = [module for name, module in sys.modules.items() if name.startswith("affix.")]
    known = {name: value for module in modules for name, value in vars(module).items()}
    with suppress(NameError):
        return typing.get_type_hints(target, localns=known | vars(inspect.getmodule(target)))
    return {}


def _leaves(hint):
    yield typing.get_origin(hint) or hint
    for argument in typing.get_args(hint):
        yield from _leaves(argument)


def _filled(**aspects):
    return {name: value for name, value in aspects.items() if value}
