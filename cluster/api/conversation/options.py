"""A request's options, checked against the model and turned into the engine's."""

import secrets
from functools import partial

from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.openai.protocol import GenerationBody
from affix.cluster.api.service import Service
from affix.engine.requests.request import Sampling
from affix.engine.requests.validation import check_block_length

_PREDICTED_CHARACTERS_A_TOKEN = 8
_DIFFUSION_FIELDS = {"block_length", "confidence_threshold", "steps_per_block", "diffusion_cache"}


def check_model(service: Service, model: str | None) -> None:
    served = service.options.model_name
    if model and model != served:
        message = f"the model {quote(model)} is not served here; this server has {served!r}"
        raise ApiError(message, 404, param="model", code="model_not_found")


def settle_options(service: Service, body: GenerationBody) -> None:
    """Refuses what the model can't take, and fills in its own defaults."""
    check_model(service, body.model)
    pml = body.prompt_format == "pml"
    if body.long_arguments and not pml:
        raise ApiError("`long_arguments` needs a PML prompt", param="long_arguments")
    if body.positions == "schema" and not pml:
        raise ApiError("`positions` 'schema' needs a PML prompt", param="positions")
    if not service.backend.info.diffusion and (given := _DIFFUSION_FIELDS & body.model_fields_set):
        name = min(given)
        raise ApiError(f"`{name}` needs a diffusion model, and this one is causal", param=name)
    if "block_length" in body.model_fields_set:
        check_block_length(body.block_length, service.backend.info)
    # `max_tokens` is left until the prompt's length is known.
    for name, value in service.request_defaults.items():
        if name != "max_tokens" and name not in body.model_fields_set:
            setattr(body, name, value)


async def sampling_of(service: Service, body: GenerationBody) -> Sampling:
    return Sampling(
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        seed=secrets.randbits(63) if body.seed is None else body.seed % 2**63,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=body.logit_bias,
        stop=tuple(filter(None, body.stop)),
        stop_token_ids=tuple(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
        skip_special_tokens=body.skip_special_tokens,
        min_tokens=body.min_tokens,
        prompt_logprobs=body.prompt_logprobs,
        prediction=await _prediction(service, body),
    )


async def _prediction(service: Service, body: GenerationBody) -> tuple[int, ...]:
    """It can't change the answer, so what isn't text, or is beyond the context, is left out."""
    info = service.backend.info
    content = body.prediction.get("content") if isinstance(body.prediction, dict) else None
    if not content or info.diffusion:
        return ()
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    text = "".join(each for each in texts if isinstance(each, str))
    text = text[: _PREDICTED_CHARACTERS_A_TOKEN * info.max_model_len]
    tokens = await service.compute(len(text), partial(service.prompts.tokenizer.encode, text))
    return tokens[: info.max_model_len]
