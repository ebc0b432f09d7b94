"""What every family's reader does with config.json."""

from collections.abc import Callable, Mapping
from typing import Any

from affix.engine.errors import ModelError
from affix.engine.models.spec import Activation, ModelSpec

RawConfig = Mapping[str, Any]
MakeSpec = Callable[..., ModelSpec]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def typed_config(model_type: str, settings: RawConfig) -> Any:
    """transformers' own class for the type, which fills in defaults and older spellings."""
    # Late, so that a model is refused before the seconds that transformers takes to import.
    from transformers import AutoConfig

    ours = ("model_type", "auto_map", "quantization_config")
    own = {key: value for key, value in settings.items() if key not in ours}
    return AutoConfig.for_model(model_type, **own)


def text_settings(settings: RawConfig) -> RawConfig:
    """Those of the text model, alone or within a multimodal one, whose own head it then has."""
    tied = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
    return {**(settings.get("text_config") or settings), **tied}


def activation_of(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def require(settings: RawConfig, **expected: object) -> None:
    for key, value in expected.items():
        if settings.get(key) not in (None, value):
            raise ModelError(f"{key}={settings[key]!r} in its config is not supported")


def chosen(**flags: bool | None) -> frozenset[str]:
    return frozenset(name for name, flag in flags.items() if flag)
