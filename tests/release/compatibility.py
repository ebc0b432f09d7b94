"""Says how today's code would break a program that was written against a release.

A surface maps each name to its aspects. An aspect that is a list, such as `keywords`, `choices` or
`labels`, may gain items. Any other keeps its value, except for those in `_RULES` and these two:

- `members` is a surface of its own.
- `gives` names the classes that a call returns or an attribute holds. A class without a public
  name has a <label> for readers, and any class that has its members can take its place.
"""

import math

_RULES = {
    "positional": lambda old, new: (new or [])[: len(old or [])] == (old or []),
    "required": lambda old, new: set(new or ()) <= set(old or ()),
    "must_define": lambda old, new: set(new or ()) <= set(old or ()),
    "lowest": lambda old, new: new is None or (old is not None and new <= old),
    "highest": lambda old, new: new is None or (old is not None and new >= old),
}
_ABSENT = "nothing"


def breaks(released, today):
    named = {name: aspects for name, aspects in released.items() if not name.startswith("<")}
    return list(_Comparison(released, today).surface("", named, today))


def losses(stored, opened, where=""):
    """How data differs from what a release made of it. Objects may gain fields."""
    if isinstance(stored, dict) and isinstance(opened, dict):
        pairs = [(key, item, opened.get(key, _ABSENT)) for key, item in stored.items()]
    elif isinstance(stored, list) and isinstance(opened, list) and len(stored) == len(opened):
        pairs = zip(range(len(stored)), stored, opened, strict=True)
    elif stored == opened or _equal_but_for_rounding(stored, opened):
        return []
    else:
        return [f"{where or 'it'} was {stored!r}, and is {opened!r}"]
    return [loss for key, old, new in pairs for loss in losses(old, new, f"{where}.{key}")]


def _equal_but_for_rounding(old, new):
    both_floats = isinstance(old, float) and isinstance(new, float)
    return both_floats and math.isclose(old, new, rel_tol=1e-12)


class _Comparison:
    def __init__(self, released, today):
        self._released, self._today = released, today
        self._compared = set()

    def surface(self, prefix, old, new):
        for name, aspects in old.items():
            if name in new:
                yield from self._entry(prefix + name, aspects, new[name])
            else:
                yield f"{prefix}{name} is gone"

    def _entry(self, name, old, new):
        for aspect in dict.fromkeys([*old, *_RULES]):
            was, now = old.get(aspect), new.get(aspect)
            if aspect == "members":
                yield from self.surface(f"{name}.", was, now or {})
            elif aspect == "gives":
                for given in was:
                    yield from self._given(name, given, now or [])
            elif aspect in _RULES:
                if not _RULES[aspect](was, now):
                    yield f"{name}: {aspect} was {was}, and is {now}"
            elif isinstance(was, list) and aspect != "default":
                if lost := [item for item in was if item not in (now or ())]:
                    yield f"{name}: {aspect} lost {lost}"
            else:
                yield from losses(was, new.get(aspect, _ABSENT), f"{name}: {aspect}")

    def _given(self, name, given, candidates):
        if not given.startswith("<") and given in candidates:
            return
        if not candidates:
            yield f"{name} no longer gives a {given}"
            return
        heir = min(candidates, key=lambda candidate: self._distance(given, candidate))
        # Classes lead back to themselves, and by many routes, so each pair is compared once.
        if (given, heir) not in self._compared:
            self._compared.add((given, heir))
            was = self._released[given]
            now = {aspect: value for aspect, value in self._today[heir].items() if aspect in was}
            yield from self._entry(name, was, now)

    def _distance(self, old, new):
        """The members that a class lost, then those that it gained."""
        was, now = (
            set(self._released[old].get("members", ())),
            set(self._today[new].get("members", ())),
        )
        return len(was - now), len(now - was)
