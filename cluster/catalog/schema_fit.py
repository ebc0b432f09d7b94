"""Refuses a schema that is too large for the model, by the module's name and place."""

from collections.abc import Iterator

from affix.engine.errors import RequestError
from affix.engine.requests.validation import check_span_capacity, check_spans
from affix.engine.status import EngineInfo
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.schemas.compiled import report
from affix.pml import PMLError, Schema
from affix.pml.tree import Module, Run, in_scope, modules


def check_modules_fit(schema: Schema, prompts: PromptBuilder, context: int) -> None:
    """No prompt could import one that doesn't."""
    by_path = dict(modules(schema.children))
    # First by the text alone, which spares tokenizing a hopeless one.
    holders: list[Schema | Module] = [schema, *by_path.values()]
    for holder in holders:
        texts = [*_own_texts(holder)]
        if sum(map(len, texts)) > context and (
            prompts.tokenizer.far_exceeds(texts, context)
            or sum(len(prompts.tokenizer.encode(text)) for text in texts) > context
        ):
            kind = "module" if isinstance(holder, Module) else "schema"
            raise PMLError(
                f"the text of {kind} {holder.name!r} is longer than the model's context of "
                f"{context:,} tokens: split it",
                holder.place,
            )
    for each in report(prompts.compile(schema)):
        if each.stored_tokens > context and (module := by_path.get(each.name)):
            raise PMLError(
                f"module {each.name!r} takes {each.stored_tokens:,} tokens to encode, and the "
                f"model's context holds {context:,}: split it, or shorten its parameters",
                module.place,
            )


def blame_module(schema: Schema, prompts: PromptBuilder, info: EngineInfo) -> PMLError | None:
    """The first module that a replica can't encode. It would name only the span's id."""
    compiled = prompts.compile(schema)
    names = {each.span_id: each.name for each in report(compiled)}
    for span in compiled.spans():
        try:
            check_spans([span], info)
            check_span_capacity([span], info)
        except RequestError as error:
            module = dict(modules(schema.children)).get(names.get(span.span_id, ""))
            name = f"module {module.name!r}" if module else "the schema's own text"
            return PMLError(f"{name} can't be cached. {error}", (module or schema).place)
    return None


def _own_texts(holder: Schema | Module) -> Iterator[str]:
    for node in in_scope(holder.children):
        if isinstance(node, Run):
            yield from (piece for piece in node.pieces if isinstance(piece, str))
