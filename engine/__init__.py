"""The inference engine, usable without Ray.

engine = Engine()
layout = engine.prompts.chat([Message("user", [Part(document, span=True), Part(question)])])
print(engine.generate(Request(layout, Sampling(max_tokens=64))).text)
"""

from typing import TYPE_CHECKING

from affix.engine.errors import ModelError, RequestError
from affix.engine.requests.layout import Layout
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Denoising, Lora, Request, Reuse, Sampling
from affix.engine.text.parts import Message, Part

if TYPE_CHECKING:
    from affix.engine.engine import Engine
    from affix.engine.models.peft_adapters import inspect_adapter

__all__ = [
    "Denoising",
    "Engine",
    "Layout",
    "Lora",
    "Message",
    "ModelError",
    "Output",
    "Part",
    "Request",
    "RequestError",
    "Reuse",
    "Sampling",
    "inspect_adapter",
]


def __getattr__(name: str) -> object:
    # Routers and command lines import this package's plain types without paying for torch.
    if name == "Engine":
        from affix.engine.engine import Engine

        return Engine
    if name == "inspect_adapter":
        from affix.engine.models.peft_adapters import inspect_adapter

        return inspect_adapter
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
