"""A real server whose random model is made to say given things, by a grammar of one sentence."""

from contextlib import contextmanager
from dataclasses import replace

from affix.engine.decoding.grammar import Grammars
from support.local_server import local_server


class _Scripted:
    def __init__(self, backend):
        self._backend = backend
        self.requests = []
        self.reply = lambda request: None

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def generate(self, requests):
        self.requests += requests
        if line := self.reply(requests[0]):
            tokens = " ".join(f"<[{token}]>" for token in line)
            sampling = replace(requests[0].sampling, grammar=f"start: {tokens}")
            requests = [replace(each, sampling=sampling) for each in requests]
        return self._backend.generate(requests)


@contextmanager
def scripted_server(model, **options):
    """Adds `say(*answers)`, `prompt()`, the last one's text, and `allows(text)`, by its grammar.

    After `reply_with(function)`, it says what the function makes of each prompt's text.
    """

    def wrap(backend):
        held.append(_Scripted(backend))
        return held[0]

    def encode(text):
        return tokenizer.backend.encode(text, add_special_tokens=False).ids

    def reply_with(function):
        def reply(request):
            answer = function(tokenizer.decode(request.layout.tokens))
            return None if answer is None else [*encode(answer), end]

        held[0].reply = reply

    def say(*answers):
        left = iter(answers)
        reply_with(lambda prompt: next(left, None))

    def allows(text):
        grammars = Grammars(tokenizer, server.engine.info.vocab_size)
        constraint = grammars.start(held[0].requests[-1].sampling.grammar)
        for token in encode(text):
            if not constraint.allowed()[token // 8] >> token % 8 & 1:
                return False
            constraint.advance(token)
        return bool(constraint.allowed()[end // 8] >> end % 8 & 1)

    held = []
    with local_server(model, wrap=wrap, **options) as server:
        tokenizer = server.engine.prompts.tokenizer
        end = tokenizer.backend.token_to_id("<|im_end|>") or min(tokenizer.stop_tokens)
        server.say, server.reply_with, server.allows = say, reply_with, allows
        server.prompt = lambda: tokenizer.decode(held[0].requests[-1].layout.tokens)
        server.requests = held[0].requests
        yield server
