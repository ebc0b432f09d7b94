"""A real server whose random model is made to say given things, by a grammar of one sentence."""

from contextlib import contextmanager
from dataclasses import replace

from affix.engine.decoding.grammar import Grammars
from support.local_server import local_server


class _Scripted:
    def __init__(self, backend):
        self._backend = backend
        self.lines, self.requests = [], []

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def generate(self, requests):
        self.requests += requests
        if self.lines:
            tokens = " ".join(f"<[{token}]>" for token in self.lines.pop(0))
            sampling = replace(requests[0].sampling, grammar=f"start: {tokens}")
            requests = [replace(each, sampling=sampling) for each in requests]
        return self._backend.generate(requests)


@contextmanager
def scripted_server(model, **options):
    """Adds `say(*answers)`, `prompt()`, the last one's text, and `allows(text)`, by its grammar."""

    def wrap(backend):
        held.append(_Scripted(backend))
        return held[0]

    def say(*answers):
        held[0].lines[:] = [tokenizer.backend.encode(f"{each}<|im_end|>").ids for each in answers]

    def allows(text):
        grammars = Grammars(tokenizer, server.engine.info.vocab_size)
        constraint = grammars.start(held[0].requests[-1].sampling.grammar)
        for token in tokenizer.backend.encode(text).ids:
            if not constraint.allowed()[token // 8] >> token % 8 & 1:
                return False
            constraint.advance(token)
        return bool(constraint.allowed()[258 // 8] >> 258 % 8 & 1)

    held = []
    with local_server(model, wrap=wrap, **options) as server:
        tokenizer = server.engine.prompts.tokenizer
        server.say, server.allows = say, allows
        server.prompt = lambda: tokenizer.decode(held[0].requests[-1].layout.tokens)
        yield server
