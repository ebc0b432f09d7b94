"""Compiles a function's syntax tree into schema nodes, and steps that choose among them."""

import ast
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Literal

from affix.pml.errors import Location, PMLError, brief
from affix.pml.markup import Verbatim
from affix.pml.prompts import DOCUMENTS_NOTE, Import, write_documents
from affix.pml.tree import ROLES, DocumentsParam, Module, Node, Param, Turn, Union, run_of, tidy

Speaker = Literal["system", "user", "assistant"]
Names = dict[str, Any]
Chosen = tuple[dict[str, str], tuple[Import, ...]]
"""The arguments and imports of one module, or of a whole prompt."""


@dataclass(frozen=True, slots=True)
class MaxTokens:
    """An argument's longest value: `days: Annotated[str, MaxTokens(8)]`."""

    tokens: int


def role(name: Speaker) -> AbstractContextManager[None]:
    """In a prompt function, `with role("system"):` says who speaks."""
    return nullcontext()


@dataclass(slots=True)
class _Steps:
    """What a call has to work out for one module."""

    arguments: dict[str, Callable[[Names], str]] = field(default_factory=dict)
    imports: list[Callable[[Names], Import | None]] = field(default_factory=list)

    def run(self, names: Names) -> Chosen:
        arguments = {name: value(names) for name, value in self.arguments.items()}
        return arguments, tuple(filter(None, (step(names) for step in self.imports)))


@dataclass(frozen=True, slots=True)
class CompiledFunction:
    function: Callable[..., object]
    nodes: tuple[Node, ...]
    steps: _Steps

    def call(self, /, *args: Any, **kwargs: Any) -> Chosen:
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        return self.steps.run(_visible_names(self.function) | bound.arguments)


def compile_function(function: Callable[..., object]) -> CompiledFunction:
    steps = _Steps()
    nodes = _Compiler(function).block(_definition(function).body, steps)
    return CompiledFunction(function, nodes, steps)


def _definition(function: Callable[..., object]) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        raise PMLError(f"@prompt can't find the source of {function.__name__}") from None
    # Dedenting a nested definition would change its strings.
    indented = lines[0][0].isspace()
    place = Location(first, 1)
    try:
        tree = ast.parse("if True:\n" * indented + "".join(lines))
    except SyntaxError:
        raise PMLError("@prompt needs a function written with def", place) from None
    ast.increment_lineno(tree, first - 1 - indented)
    found = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
    if not isinstance(found, ast.FunctionDef) or found.name != function.__name__:
        raise PMLError("@prompt needs a function written with def", place)
    return found


def _visible_names(function: Any) -> Names:
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            names[name] = cell.cell_contents
    return names


class _Compiler:
    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._file = inspect.getfile(function)
        self._arguments = inspect.signature(function).parameters
        self._names = _visible_names(function)

    def block(self, statements: Sequence[ast.stmt], steps: _Steps) -> tuple[Node, ...]:
        nodes: list[Node | None] = []
        lines: list[str | Param] = []
        for statement in statements:
            match statement:
                case ast.Expr(ast.Constant(str()) | ast.JoinedStr() | ast.Name() as text):
                    lines += ["\n", *self._text(text, steps)]
                case ast.Pass() | ast.Expr(ast.Constant(EllipsisType())):
                    pass
                case _:
                    nodes += [run_of(lines[1:]), self._node(statement, steps)]
                    lines.clear()
        return tuple(filter(None, [*nodes, run_of(lines[1:])]))

    def _node(self, statement: ast.stmt, steps: _Steps) -> Node:
        match statement:
            case ast.If():
                return self._if(statement, steps)
            case ast.Match():
                return self._match(statement, steps)
            case ast.Expr(ast.Call() as call):
                return self._call(call, steps)
            case ast.With([ast.withitem(ast.Call(callee, [ast.Constant(name)], []), None)]) if (
                self._resolve(callee) is role
            ):
                if name not in ROLES:
                    raise self._error(statement, f"the role must be one of {', '.join(ROLES)}")
                return Turn(str(name), self.block(statement.body, steps))
        raise self._error(
            statement,
            f"`{brief(ast.unparse(statement).splitlines()[0])}` isn't supported: use strings, if, "
            "match, `with role(…)` and calls of other prompt functions",
        )

    def _text(self, expression: ast.expr, steps: _Steps) -> tuple[str | Param, ...]:
        pieces: list[str | Param] = []
        for part in expression.values if isinstance(expression, ast.JoinedStr) else [expression]:
            if isinstance(part, ast.Constant):
                if "\0" in str(part.value):
                    raise self._error(part, "U+0000 isn't text")
                pieces.append(str(part.value))
            elif isinstance(part, ast.FormattedValue):
                pieces.append(self._field(part, steps))
            else:
                bare = ast.copy_location(ast.FormattedValue(part, -1), part)
                pieces.append(self._field(bare, steps))
        run = tidy(pieces)
        return run.pieces if run else ()

    def _field(self, field: ast.FormattedValue, steps: _Steps) -> Verbatim | Param:
        name = field.value.id if isinstance(field.value, ast.Name) else ""
        plain = field.conversion == -1 and field.format_spec is None
        if name in self._arguments:
            key = name if plain and name != "schema" else f"{name}.{len(steps.arguments) + 1}"
            if plain and DOCUMENTS_NOTE in self._notes(name, field):
                steps.arguments[key] = lambda names: write_documents(name, names[name])
                return DocumentsParam(key)
            steps.arguments[key] = self._evaluator(ast.JoinedStr([field]), field)
            return Param(key, self._length(name, field))
        if plain and isinstance(constant := self._names.get(name), str):
            return Verbatim(constant)
        raise self._error(
            field.value,
            f"`{brief(ast.unparse(field.value))}` is neither an argument nor a string constant: "
            "compute it outside, and pass it in",
        )

    def _notes(self, name: str, where: ast.expr) -> Sequence[object]:
        annotation = self._arguments[name].annotation
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, self._names)
            except NameError as error:
                raise self._error(where, f"in the annotation of {name!r}, {error}") from None
        return getattr(annotation, "__metadata__", ())

    def _length(self, name: str, where: ast.expr) -> int:
        for note in self._notes(name, where):
            if isinstance(note, MaxTokens) and type(note.tokens) is int and note.tokens > 0:
                return note.tokens
        raise self._error(
            where, f"{name!r} needs a maximum length, as in `{name}: Annotated[str, MaxTokens(16)]`"
        )

    def _if(self, statement: ast.If, steps: _Steps) -> Node:
        branches = [statement]
        while len(branches[-1].orelse) == 1 and isinstance(branches[-1].orelse[0], ast.If):
            branches.append(branches[-1].orelse[0])
        tests = [self._evaluator(branch.test, branch) for branch in branches]
        bodies = [branch.body for branch in branches]
        if branches[-1].orelse:
            tests.append(lambda names: True)
            bodies.append(branches[-1].orelse)

        def choose(names: Names) -> int | None:
            return next((index for index, test in enumerate(tests) if test(names)), None)

        members = self._alternatives("if", bodies, choose, steps)
        return members[0] if len(members) == 1 else Union(members)

    def _match(self, statement: ast.Match, steps: _Steps) -> Union:
        """Python does the matching, on a copy whose cases only say which they are."""
        cases = [
            ast.match_case(case.pattern, case.guard, ast.parse(f"__case__ = {index}").body)
            for index, case in enumerate(statement.cases)
        ]
        chooser = ast.copy_location(ast.Match(statement.subject, cases), statement)
        code = compile(ast.Module([chooser], []), self._file, "exec")

        def choose(names: Names) -> int | None:
            exec(code, names)
            index: int | None = names.pop("__case__", None)
            return index

        bodies = [case.body for case in statement.cases]
        return Union(self._alternatives("match", bodies, choose, steps))

    def _alternatives(
        self,
        keyword: str,
        bodies: list[list[ast.stmt]],
        choose: Callable[[Names], int | None],
        steps: _Steps,
    ) -> tuple[Module, ...]:
        stem = f"{keyword}-{len(steps.imports) + 1}"
        inner = [_Steps() for _ in bodies]
        members = tuple(
            Module(
                f"{stem}.{index + 1}" if len(bodies) > 1 else stem, self.block(body, inner[index])
            )
            for index, body in enumerate(bodies)
        )

        def step(names: Names) -> Import | None:
            index = choose(names)
            return None if index is None else Import(members[index].name, *inner[index].run(names))

        steps.imports.append(step)
        return members

    def _call(self, call: ast.Call, steps: _Steps) -> Module:
        callee = getattr(self._resolve(call.func), "compiled", None)
        if not isinstance(callee, CompiledFunction):
            raise self._error(
                call, f"`{brief(ast.unparse(call.func))}` isn't a prompt function defined above"
            )
        name = f"{callee.function.__name__[:100]}-{len(steps.imports) + 1}"
        forwarded = ast.Call(ast.Name("__call__", ast.Load()), call.args, call.keywords)
        evaluate = self._evaluator(forwarded, call)
        steps.imports.append(
            lambda names: Import(name, *evaluate(names | {"__call__": callee.call}))
        )
        return Module(name, callee.nodes)

    def _resolve(self, expression: ast.expr) -> object:
        if isinstance(expression, ast.Attribute):
            return getattr(self._resolve(expression.value), expression.attr, None)
        if isinstance(expression, ast.Name) and expression.id not in self._arguments:
            return self._names.get(expression.id)
        return None

    def _evaluator(self, expression: ast.expr, at: ast.stmt | ast.expr) -> Callable[[Names], Any]:
        located = expression if hasattr(expression, "lineno") else ast.copy_location(expression, at)
        code = compile(ast.fix_missing_locations(ast.Expression(located)), self._file, "eval")
        return lambda names: eval(code, names)

    def _error(self, node: ast.stmt | ast.expr, reason: str) -> PMLError:
        where = f"in {self._function.__name__} ({self._file})"
        return PMLError(f"{where}, {reason}", Location(node.lineno, node.col_offset + 1))
