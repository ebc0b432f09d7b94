"""Refuses a schema that is too large for the model, by the module's name and place."""

from collections.abc import Iterator

from affix.engine.errors import RequestError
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


def blame_module(error: RequestError, schema: Schema, prompts: PromptBuilder) -> Exception:
    """A replica knows a module only by its span's id, which means nothing to the author."""
    for each in report(prompts.compile(schema)):
        if (subject := f"Span {each.span_id}") in str(error):
            module = dict(modules(schema.children)).get(each.name)
            name = f"module {each.name!r}" if module else f"the text {each.name}"
            return PMLError(str(error).replace(subject, name), (module or schema).place)
    return error


def _own_texts(holder: Schema | Module) -> Iterator[str]:
    for node in in_scope(holder.children):
        if isinstance(node, Run):
            yield from (piece for piece in node.pieces if isinstance(piece, str))
