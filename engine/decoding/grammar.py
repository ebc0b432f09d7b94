"""Constrained output, through llguidance, which is imported only once a request needs it."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from affix.engine.decoding.dead_ends import check_no_dead_end
from affix.engine.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from affix.engine.text.tokenizer import Tokenizer


def json_grammar(schema: dict[str, Any]) -> str:
    """The grammar of the JSON values that match a schema."""
    from llguidance import LLMatcher

    try:
        # Unbounded whitespace lets a weak model fill max_tokens without saying anything.
        grammar = LLMatcher.grammar_from_json_schema(
            schema, defaults={"whitespace_pattern": r"[ \n]{1,12}"}
        )
        problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        problem = str(error)
    if problem:
        raise RequestError(f"The JSON schema can't be enforced: {problem}")
    check_no_dead_end(schema)
    return grammar


class Constraint:
    """One output's place in a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token, lowest first."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def advance(self, token: int) -> bool:
        """Returns whether the output is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RequestError(f"The output format can't be enforced: {cause}")


class Grammars:
    """Starts constraints for one model. Its token table is built on first use."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def start(self, grammar: str) -> Constraint:
        """It may take seconds, without the GIL. Copies share what it has computed."""
        from llguidance import LLMatcher

        constraint = Constraint(LLMatcher(self._table, grammar, log_level=0))
        constraint.allowed()
        return constraint

    def build_table(self) -> None:
        """That holds the GIL, so a replica does it before it serves."""
        with suppress(RequestError, ImportError):
            _ = self._table

    @cached_property
    def _table(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        backend = self._tokenizer.backend
        try:
            return LLTokenizer(
                backend.to_str(),
                n_vocab=max(self._vocab_size, backend.get_vocab_size()),
                eos_token=sorted(self._tokenizer.stop_tokens) or None,
            )
        except ValueError as error:
            raise RequestError(f"This model's tokenizer can't follow a grammar: {error}") from None
