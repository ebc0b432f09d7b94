"""From a conversation, or plain prompts, to the engine's validated requests."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from pydantic_core import to_json

from affix.cluster.api import limits
from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError
from affix.cluster.api.generation import constraints
from affix.cluster.api.generation.conversation import (
    Conversation,
    ImageReference,
    SpanReference,
    content_of,
)
from affix.cluster.api.generation.image_loader import load_images
from affix.cluster.api.generation.options import GenerationOptions
from affix.cluster.api.generation.output_parser import OutputParser, Thinking
from affix.cluster.api.middleware import RequestContext
from affix.cluster.api.service import SMALL, Service
from affix.cluster.api.tools.formats import MARKER
from affix.cluster.api.tools.parser import CallParser
from affix.cluster.api.tools.prompting import (
    CallableTools,
    callable_tools,
    for_template,
    offered_tools,
    with_tools,
)
from affix.cluster.catalog.rows import Match, TenantView, matchable, split_name
from affix.engine.errors import RequestError
from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.layout import Layout, last_tokens
from affix.engine.requests.request import Denoising, Lora, Request, Reuse, Sampling
from affix.engine.requests.validation import check_block_length, fits, prepare
from affix.engine.text.parts import Content, Matcher, Part, span_id
from affix.engine.text.schemas.layout import Dialogue
from affix.pml import parse_prompt

PlainPrompt = Content | tuple[int, ...]
_LayOut = Callable[[Matcher | None], list[Layout]]

_PREDICTED_CHARACTERS_A_TOKEN = 8
_DIFFUSION_FIELDS = {"block_length", "confidence_threshold", "steps_per_block", "diffusion_cache"}
_SAMPLING_FIELDS = (
    *("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("repetition_penalty", "ignore_eos", "skip_special_tokens", "min_tokens", "prompt_logprobs"),
)


@dataclass(frozen=True, slots=True)
class Generation:
    requests: list[PreparedRequest]
    """`options.n` in a row for each prompt."""
    options: GenerationOptions
    labels: dict[str, Json]
    """What the response adds about a span, by its id."""
    parsers: list[OutputParser] = field(default_factory=list)
    """For each of a chat's choices."""


class Preprocessor:
    """Serves one HTTP request, whose body has `size` bytes."""

    def __init__(
        self, service: Service, context: RequestContext, options: GenerationOptions, size: int
    ) -> None:
        self._service, self._context, self._size = service, context, size
        self._info, self._tenant = service.backend.info, context.tenant
        self._options = _with_model_defaults(options, service)
        self._exact = not options.cache or options.anchor_ratio == 1
        self._exact |= options.prompt_logprobs is not None
        # Kept KV was encoded as its own prompt had it, so asking for a way opts out.
        own_encoding = options.span_encoding is not None or options.lead_in is not None
        self._discover = options.discover and not own_encoding
        self._contexts = limits.MAX_CONTEXTS if options.truncate_prompt_tokens else 1
        self._as_of = time.time()
        self._adapter: Lora | None = None
        self._view: TenantView | None = None
        self._resolved: dict[Part, list[Part]] = {}
        self._declared: dict[str, Match] = {}
        """What declares the spans that the request names or marks, by id."""

    async def chat(self, chat: Conversation) -> Generation:
        service, options = self._service, self._options
        form, tokenizer = service.call_format, service.prompts.tokenizer
        tools = callable_tools(chat.tools, chat.tool_choice, chat.messages, form)
        asked = constraints.asked_format(options)
        lay_out = await self._chat_layout(chat)
        [layout], matched = await self._lay_out(lay_out)
        thinking, use = self._thinking(chat, layout), chat.reasoning
        unmarked = thinking and not (thinking.readable_in_content or chat.continue_final_message)
        # Content that has a format can't hold reasoning too.
        if use == "in content" and (asked or tools.forced or unmarked):
            use = "apart"
        markers = form.markers if form and tools.functions else []
        if service.thinking_tags and (markers or use != "in content"):
            markers += MARKER.findall("".join(service.thinking_tags))
        hidden = tokenizer.special_tokens.intersection(map(tokenizer.backend.token_to_id, markers))

        sampling = await self._sampling(
            logprobs=chat.logprobs,
            grammar=await self._grammar(tools, thinking),
            skip_special_tokens=options.skip_special_tokens and not hidden,
            **(thinking.stops if thinking else {}),
        )
        request = partial(self._request, sampling, chat.max_tokens, chat.response_id)
        generation = await self._generation([layout], matched, lay_out, request)
        schemas = {function.name: function.parameters or {} for function in tools.functions}
        most_calls = None if tools.several else 1
        for _ in range(options.n):
            calls = CallParser(form, schemas) if form and schemas else None
            generation.parsers.append(OutputParser(thinking, use, calls, most_calls))
        return generation

    async def completions(
        self,
        prompts: Sequence[PlainPrompt],
        max_tokens: int | None,
        logprobs: int | None,
        scored: int | None,
    ) -> Generation:
        """`max_tokens` isn't capped. `scored` takes the place of the options' `prompt_logprobs`."""
        own = {} if scored is None else {"prompt_logprobs": scored}
        if own:
            self._exact = True
        lay_out = await self._plain_layouts(prompts)
        grammar = await self._grammar(CallableTools([], False, False, False), None)
        sampling = await self._sampling(
            max_tokens=max_tokens, logprobs=logprobs, grammar=grammar, **own
        )
        request = partial(self._request, sampling, None, "")
        return await self._generation(*await self._lay_out(lay_out), lay_out, request)

    async def tokens(self, prompt: Conversation | str) -> list[int]:
        """Of a prompt that may be longer than the model's context."""
        self._contexts, self._exact = limits.MAX_CONTEXTS, True
        if isinstance(prompt, str):
            lay_out = await self._plain_layouts([prompt])
        else:
            form = self._service.call_format
            callable_tools(prompt.tools, prompt.tool_choice, prompt.messages, form)
            lay_out = await self._chat_layout(prompt)
        return (await self._lay_out(lay_out))[0][0].tokens

    async def _chat_layout(self, chat: Conversation) -> _LayOut:
        service, options = self._service, self._options
        self._adapter = await service.adapter_of(options.model)
        if not chat.messages:
            raise ApiError("the conversation is empty", param="messages")
        suffix = content_of(options.suffix, "suffix")
        contents = [suffix, *(m.content for m in chat.messages), *(d.text for d in chat.documents)]
        await self._look_up(contents)
        await self._check_size(contents)
        variables = self._template_variables(chat)
        ending = chat.add_generation_prompt, chat.continue_final_message
        fitted = partial(for_template, form=service.call_format)
        first = _pml_message(chat) if options.prompt_format == "pml" else None
        pml = None if first is None else await self._pml(chat.messages[first].content, "messages")

        def lay_out(matcher: Matcher | None) -> list[Layout]:
            tools = offered_tools(chat.tools, service.call_format)
            extras = (each.extra for group in (chat.messages, chat.documents) for each in group)
            if other := [*filter(None, (tools, options.chat_template_kwargs, *extras))]:
                what = "tools and template arguments"
                service.check_length([to_json(other).decode()], what, self._contexts)
            messages = [replace(m, content=self._content(m.content)) for m in chat.messages]
            if pml and first is not None:
                before, tools = with_tools(fitted(messages[:first]), tools, service.call_format)
                dialogue = Dialogue(before, fitted(messages[first + 1 :]), tools, *ending)
                return [pml(dialogue=dialogue, matcher=matcher, template_kwargs=variables)]
            messages, tools = with_tools(fitted(messages), tools, service.call_format)
            layout = service.prompts.chat(
                messages,
                suffix=self._content(suffix),
                tools=tools,
                template_kwargs=variables,
                add_special_tokens=options.add_special_tokens is True,
                add_generation_prompt=ending[0],
                continue_final_message=ending[1],
                span_encoding=options.span_encoding,
                lead_in=options.lead_in,
                documents=[replace(d, text=self._content(d.text)) for d in chat.documents],
                matcher=matcher,
            )
            return [layout]

        return lay_out

    async def _plain_layouts(self, prompts: Sequence[PlainPrompt]) -> _LayOut:
        options = self._options
        self._adapter = await self._service.adapter_of(options.model)
        if len(prompts) * options.n > limits.MAX_CHOICES:
            message = f"{len(prompts)} prompts times n = {options.n} pass the limit of"
            raise ApiError(f"{message} {limits.MAX_CHOICES} choices", param="prompt")
        if options.prompt_format == "pml":
            each = [await self._pml(prompt, "prompt") for prompt in prompts]
            return lambda matcher: [pml(matcher=matcher) for pml in each]
        suffix = content_of(options.suffix, "suffix")
        texts = ["" if isinstance(prompt, tuple) else prompt for prompt in prompts]
        await self._look_up([suffix, *texts])
        for text in texts:
            await self._check_size([text, suffix])
        return lambda matcher: [
            self._service.prompts.completion(
                prompt if isinstance(prompt, tuple) else self._content(prompt),
                suffix=self._content(suffix),
                span_encoding=options.span_encoding,
                lead_in=options.lead_in,
                matcher=matcher,
                add_special_tokens=options.add_special_tokens is not False,
            )
            for prompt in prompts
        ]

    async def _pml(self, source: object, field: str) -> Callable[..., Layout]:
        """`PromptBuilder.pml`, with all but the dialogue and the matcher given."""
        service, options = self._service, self._options
        if not isinstance(source, str):
            raise ApiError("with `prompt_format` 'pml', a prompt is a string", param=field)
        if options.suffix:
            raise ApiError("a PML prompt takes no `suffix`: use <generate/>", param="suffix")
        await service.check_texts([source], "a prompt")
        prompt = await service.compute(len(source), partial(parse_prompt, source))
        # Even a short prompt may be the first to have its schema tokenized.
        self._size = max(self._size, SMALL)
        return partial(
            service.prompts.pml,
            await service.catalog.parse((await self._rows()).get("schema", prompt.schema)),
            prompt,
            positions=options.positions,
            span_encoding=options.span_encoding,
            lead_in=options.lead_in,
            template_kwargs=options.chat_template_kwargs,
            long_arguments=options.long_arguments,
        )

    def _template_variables(self, chat: Conversation) -> Json | None:
        """Templates name their switch in several ways, and ignore the names they don't read."""
        variables: Json = {"verbosity": chat.verbosity} if chat.verbosity else {}
        if effort := chat.reasoning_effort or self._service.options.reasoning_effort:
            variables |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            variables["reasoning_effort"] = self._service.efforts.get(effort, effort)
        return variables | (self._options.chat_template_kwargs or {}) or None

    async def _rows(self) -> TenantView:
        self._view = self._view or await self._service.catalog.view(self._tenant)
        return self._view

    async def _look_up(self, contents: Sequence[Content]) -> None:
        parts = _parts(contents)
        await self._look_up_spans([part for part in parts if not isinstance(part, ImageReference)])
        resolved = ((part, own) for part in parts for own in self._resolved.get(part, [part]))
        if images := {part: own for part, own in resolved if isinstance(own, ImageReference)}:
            most_tokens = self._contexts * self._info.max_model_len
            loaded = await load_images(self._service, [*images.values()], self._tenant, most_tokens)
            for part, reference in images.items():
                self._resolved[part] = [await self._shared_if_due(loaded[reference])]

    async def _shared_if_due(self, part: Part) -> Part:
        """An image is a span if it is marked, in a collection that matches, or discovered."""
        info = self._info
        if not part.image or self._exact:
            return part
        match = (await self._rows()).by_pixels(part.image.id)
        discovered = self._discover and info.discover and matchable(info) and not info.recurrent
        if not (part.span or discovered or (match and match.owner.match)):
            return part
        owner = match and self._declared.setdefault(part.image.id, match).owner
        return replace(part, span=True, lead_in=owner.lead_in if owner else None)

    async def _look_up_spans(self, parts: Iterable[Part]) -> None:
        """Declared text has its own lead-in and anchors, whether it is named or marked."""
        spans = dict.fromkeys(part for part in parts if part.span)
        if not spans:
            return
        service, options, rows = self._service, self._options, await self._rows()
        for part in spans:
            if isinstance(part, SpanReference):
                match = rows.by_name(*part.document) if part.id is None else rows.by_id(part.id)
            elif not self._exact and (same := rows.by_text(part.text)):
                match = same
            else:
                continue
            if isinstance(part, SpanReference) and part.id and match.row.kind == "schema":
                given = await service.catalog.parse(match.row), part.id, options.span_encoding
                build = partial(service.prompts.schema_part, *given, options.lead_in)
                found = await service.compute(SMALL, build)
            elif match.row.image:
                self._declared[match.row.span_ids[0]], name = match, match.row.name
                lead_in = match.owner.lead_in
                found = ImageReference("", True, lead_in, url=match.row.text, place=name)
            else:
                found, self._declared[span_id(match.row.text)] = match.part, match
            before, _, after = part.text.partition(found.text) if part.text else ("", "", "")
            self._resolved[part] = [Part(before), found, Part(after)]
        declared = [found for _, found, _ in self._resolved.values()]
        self._size += sum(map(len, {t for p in declared for t in (p.text, p.lead_in or "")}))

    def _content(self, content: Content) -> Content:
        if isinstance(content, str) or not self._resolved:
            return content
        return [each for part in content for each in self._resolved.get(part, [part])]

    async def _check_size(self, contents: Sequence[Content]) -> None:
        parts = _parts(map(self._content, contents))
        if (spans := sum(part.span for part in parts)) > limits.MAX_SPANS:
            raise ApiError(f"the prompt has {spans} spans, and the limit is {limits.MAX_SPANS}")
        texts = [part.text for part in parts] + [each for each in contents if isinstance(each, str)]
        await self._service.check_texts(texts, "a prompt", self._contexts)

    async def _lay_out(self, lay_out: _LayOut) -> tuple[list[Layout], Mapping[str, Match]]:
        """With the declared texts that were found in them, by span id."""
        options, service = self._options, self._service
        everything = self._discover and self._info.discover
        matcher = None if self._exact else (await self._rows()).matcher(everything)
        if not matcher:
            return await service.compute(self._size, partial(lay_out, None)), {}
        framing = options.span_encoding, options.lead_in
        cut = partial(matcher.excerpts, service.prompts, self._info, *framing, limits.MAX_SPANS)
        # Even a short prompt may be the first to have a document indexed or tokenized.
        size = max(self._size, SMALL if matcher.rows.usage["documents"] else 0)
        return await service.compute(size, lambda: [*map(cut, lay_out(matcher))]), matcher.found

    def _thinking(self, chat: Conversation, layout: Layout) -> Thinking | None:
        tags, last = self._service.thinking_tags, chat.messages[-1].content
        if not (tags and chat.continue_final_message):
            return Thinking.after(layout, tags, self._service.prompts.tokenizer)
        begun = last if isinstance(last, str) else "".join(part.text for part in last)
        opened = begun.rfind(tags.opener) > begun.rfind(tags.closer)
        return Thinking(tags, opened=True) if opened else None

    async def _grammar(self, tools: CallableTools, thinking: Thinking | None) -> str | None:
        service, asked = self._service, constraints.asked_format(self._options)
        if not (asked or constraints.needs_grammar(tools)):
            return None

        def build() -> str | None:
            answer = constraints.answer_grammar(*asked) if asked else None
            tokenizer = service.prompts.tokenizer
            return constraints.turn_grammar(answer, tools, service.call_format, thinking, tokenizer)

        return await service.compute(SMALL, build)

    async def _sampling(self, **own: Any) -> Sampling:
        options = self._options
        given: Json = {name: getattr(options, name) for name in _SAMPLING_FIELDS}
        return Sampling(
            **given | own,
            top_k=max(options.top_k, 0),
            seed=secrets.randbits(63) if options.seed is None else options.seed % 2**63,
            stop=tuple(filter(None, options.stop)),
            stop_token_ids=tuple(options.stop_token_ids),
            prediction=await self._prediction(),
        )

    async def _prediction(self) -> tuple[int, ...]:
        """It can't change the answer, so what isn't text, or is beyond the context, is left out."""
        given, service, context = self._options.prediction, self._service, self._info.max_model_len
        content = given.get("content") if isinstance(given, dict) else None
        if not content or self._info.diffusion:
            return ()
        parts = content if isinstance(content, list) else [{"text": content}]
        texts = (part.get("text") for part in parts if isinstance(part, dict))
        text = "".join(each for each in texts if isinstance(each, str))
        text = text[: _PREDICTED_CHARACTERS_A_TOKEN * context]
        tokens = await service.compute(len(text), partial(service.prompts.tokenizer.encode, text))
        return tokens[:context]

    async def _generation(
        self,
        layouts: list[Layout],
        matched: Mapping[str, Match],
        lay_out: _LayOut,
        request: Callable[[Layout, Mapping[str, Match]], PreparedRequest],
    ) -> Generation:
        """Every prompt is prepared before any starts, so a bad one starts none of the others."""
        try:
            prompts = [request(layout, matched) for layout in layouts]
            refused = matched and not all(map(self._fits, prompts))
        except RequestError:
            if not (refused := matched):
                raise
        if refused:  # Spans cost pages, and a token at each end. Matching never gets one refused.
            layouts, matched = await self._service.compute(self._size, partial(lay_out, None)), {}
            prompts = [request(layout, matched) for layout in layouts]
        labels = {id: _label(match) for id, match in self._declared.items()}
        labels |= {id: {"matched": True} | _label(match) for id, match in matched.items()}
        # Callers may repeat their own request ids, and an engine's must differ.
        stem = f"{self._context.id}-{secrets.token_hex(4)}"
        choices = enumerate(product(prompts, range(self._options.n)))
        requests = [replace(each, choice=n, id=f"{stem}-{index}") for index, (each, n) in choices]
        return Generation(requests, self._options, labels)

    def _fits(self, request: PreparedRequest) -> bool:
        return fits(request, self._info) and len(request.layout.shared) <= limits.MAX_SPANS

    def _request(
        self,
        sampling: Sampling,
        cap: int | None,
        tag: str,
        layout: Layout,
        matched: Mapping[str, Match],
    ) -> PreparedRequest:
        options, info = self._options, self._info
        if keep := options.truncate_prompt_tokens:
            asked = sampling.max_tokens or cap or 1
            room = info.max_model_len - (asked if asked < info.max_model_len else 1)
            layout = last_tokens(layout, room if keep < 0 else keep)
        denoising = Denoising(
            block_length=options.block_length,
            confidence_threshold=options.confidence_threshold,
            steps_per_block=options.steps_per_block,
            cache=options.diffusion_cache,
        )
        request = Request(
            layout, sampling, self._reuse(layout, matched, tag), denoising, adapter=self._adapter
        )
        limit = self._service.request_defaults.get("max_tokens") if cap is None else cap
        if sampling.max_tokens is None and limit is not None:
            most = min(int(limit), max(1, info.max_model_len - layout.extent))
            capped = prepare(replace(request, sampling=replace(sampling, max_tokens=most)), info)
            if fits(capped, info):
                return capped
        # Without `max_tokens`, the replica allows what its pool has room for.
        return prepare(request, info)

    def _reuse(self, layout: Layout, matched: Mapping[str, Match], tag: str) -> Reuse:
        """The request's anchors, else the most that its collections ask for, else the server's."""
        options, ids = self._options, _span_ids(layout)
        owners = [each[id].owner for each in (self._declared, matched) for id in ids & each.keys()]
        ratios = [owner.anchor_ratio for owner in owners if owner.anchor_ratio is not None]
        depths = [owner.anchor_depth for owner in owners if owner.anchor_depth is not None]
        choices = (
            options.anchor_ratio,
            max(ratios, default=None),
            self._service.options.anchor_ratio,
        )
        depth = 1.0 if self._info.diffusion else max(depths, default=1.0)
        return Reuse(
            cache=options.cache,
            salt=options.cache_salt,
            tenant=self._tenant,
            persist=options.store,
            tag=tag,
            discover=self._discover,
            declared=self._view.known(ids) if self._view else (),
            as_of=self._as_of,
            anchor_ratio=next((ratio for ratio in choices if ratio is not None), None),
            anchor_selector=options.anchor_selector,
            anchor_depth=options.anchor_depth or depth,
        )


def _with_model_defaults(options: GenerationOptions, service: Service) -> GenerationOptions:
    """Also refuses what the model can't take."""
    pml, given = options.prompt_format == "pml", options.model_fields_set
    if options.long_arguments and not pml:
        raise ApiError("`long_arguments` needs a PML prompt", param="long_arguments")
    if options.positions == "schema" and not pml:
        raise ApiError("`positions` 'schema' needs a PML prompt", param="positions")
    if not service.backend.info.diffusion and (name := min(_DIFFUSION_FIELDS & given, default="")):
        raise ApiError(f"`{name}` needs a masked diffusion model, and this isn't one", param=name)
    if "block_length" in given:
        check_block_length(options.block_length, service.backend.info)
    # `max_tokens` is left until the prompt's length is known.
    unset = service.request_defaults.keys() - given - {"max_tokens"}
    return options.model_copy(update={name: service.request_defaults[name] for name in unset})


def _pml_message(chat: Conversation) -> int:
    """Only the first user message is markup, so that what people say later stays text."""
    if chat.documents:
        message = 'a PML prompt takes no `documents`: use <param type="documents"/>'
        raise ApiError(message, param="documents")
    for index, given in enumerate(chat.messages):
        if given.role == "user":
            return index
    raise ApiError("with `prompt_format` 'pml', a user message holds the prompt", param="messages")


def _parts(contents: Iterable[Content]) -> list[Part]:
    return [part for content in contents if not isinstance(content, str) for part in content]


def _span_ids(layout: Layout) -> set[str]:
    return {span.span_id for span in layout.shared}


def _label(match: Match) -> Json:
    if match.row.kind != "document":
        return {}
    collection, name = split_name(match.row.name)
    return {"collection": collection, "name": name}
