"""A request's images: their limits, the hosts that they may come from, and their decoding."""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from affix.cluster.api import limits
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.generation.conversation import ImageReference
from affix.cluster.api.service import Service
from affix.engine.errors import ContextLengthError
from affix.engine.text.parts import Part
from affix.utils.images import MAX_IMAGE_BYTES, TOO_LARGE, read_data_url
from affix.utils.sizes import format_size

_FETCH_SECONDS = 10
# Few, since each may hold the largest image's pixels several times over.
_DECODERS = ThreadPoolExecutor(2, "affix-image")


async def load_images(
    service: Service, references: Sequence[ImageReference], tenant: str, most_tokens: int
) -> dict[ImageReference, Part]:
    """On a model that reads only text, a tool's image becomes the note that says so."""
    if not service.prompts.spec.vision:
        for each in references:
            if not each.text:
                raise _refusal(each, "can't be used: this model reads only text")
        return {each: Part(each.text) for each in references}
    if len(references) > limits.MAX_IMAGES:
        raise _refusal(references[limits.MAX_IMAGES], f"is over the limit of {limits.MAX_IMAGES}")
    parts: dict[ImageReference, Part] = {}
    run, size, tokens = asyncio.get_running_loop().run_in_executor, 0, 0
    for each in references:
        try:
            if each.url[:5].lower() == "data:":
                file = await run(_DECODERS, read_data_url, each.url)
            else:
                file = await _fetch(each.url, service.options.image_hosts)
            if (size := size + len(file)) > limits.MAX_ALL_IMAGES_BYTES:
                most = format_size(limits.MAX_ALL_IMAGES_BYTES)
                raise ValueError(f"brings the request's images over the limit of {most}")
            image = await run(_DECODERS, service.prompts.images.read, file, tenant)
        except ValueError as error:
            raise _refusal(each, str(error)) from None
        if (tokens := tokens + len(image.encoding.tokens)) > most_tokens:
            raise ContextLengthError(
                f"this model's maximum context length is {service.backend.info.max_model_len} "
                f"tokens, and the images up to {each.place} take {tokens}"
            )
        parts[each] = Part("", each.span, each.lead_in, image=image)
    return parts


def _refusal(image: ImageReference, reason: str) -> ApiError:
    return ApiError(f"{image.place}: the image {reason}", param=image.place, code="invalid_image")


async def _fetch(address: str, hosts: Collection[str]) -> bytes:
    """No redirect is followed and no proxy is used, so it reaches the listed hosts alone."""
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("needs a data URL, such as data:image/png;base64,...")
    host, listed = url.netloc.decode(), {each.lower() for each in hosts}
    usual_port = f"{host}:{443 if url.scheme == 'https' else 80}"
    if host not in listed and (url.port or usual_port not in listed):
        raise ValueError(
            f"isn't fetched, since the server's --image-hosts doesn't list {quote(host)}; "
            "send it as a data URL"
        )
    body, headers = bytearray(), {"Accept-Encoding": "identity"}
    try:
        async with (
            asyncio.timeout(_FETCH_SECONDS),
            await asyncio.to_thread(httpx.AsyncClient, trust_env=False, timeout=None) as client,
            client.stream("GET", url, headers=headers) as response,
        ):
            if response.status_code != 200:
                raise ValueError(f"can't be fetched: {host} answered {response.status_code}")
            async for piece in response.aiter_raw():
                body += piece
                if len(body) > MAX_IMAGE_BYTES:
                    raise ValueError(TOO_LARGE)
    except (httpx.HTTPError, TimeoutError) as error:
        reason = str(error) or f"no answer came in {_FETCH_SECONDS} s"
        raise ValueError(f"can't be fetched from {host}: {reason}") from None
    return bytes(body)
