"""The sampling values that a checkpoint's generation_config.json recommends."""

import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger(__name__)

# Those that vLLM applies, each with the request's name for it and the values that a request takes.
_FIELDS: dict[str, tuple[str, type, float, float]] = {
    "temperature": ("temperature", float, 0, 100),
    "top_p": ("top_p", float, 0, 1),
    "top_k": ("top_k", int, -1, 2**31 - 1),
    "min_p": ("min_p", float, 0, 1),
    "repetition_penalty": ("repetition_penalty", float, 0.01, 100),
    "max_new_tokens": ("max_tokens", int, 1, 2**31 - 1),
}


def request_defaults(generation: Mapping[str, Any], diffusion: bool) -> dict[str, float]:
    """A value that no request could have is left out, since the model is still worth serving."""
    defaults = {}
    for key, (name, kind, least, most) in _FIELDS.items():
        value = generation.get(key)
        if value is None or (diffusion and name == "repetition_penalty"):
            continue
        if type(value) in (int, kind) and least <= value <= most:
            defaults[name] = value
        else:
            logger.warning("generation_config.json's %s of %r is ignored", key, value)
    return defaults
