"""From an API's request to the engine's. All that can be refused is refused here, since a prefill takes minutes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlxglm.api.billing import without_billing_lines
from mlxglm.api.request import ApiRequest, Chat, RequestDefaults
from mlxglm.chat.messages import normalize_messages
from mlxglm.chat.parser import THINK, THINK_END
from mlxglm.chat.tokenizer import ChatTokenizer, Prompt
from mlxglm.chat.vocabulary import check_token_ids
from mlxglm.engine.grammar import check_constraint
from mlxglm.engine.request import Grammar, ReplyFormat, Request, Sampling, check_prompt_length, counting_limit
from mlxglm.errors import RequestError

MAX_STOP_CHARACTERS = 16_384
MAX_COUNTED_TOKENS = 1 << 20  # in a text that is only tokenized, and in all the prompts of a request
MAX_ECHOED_VALUES = 1 << 20  # tokens and their top log-probabilities, of about 300 bytes each
BOS = "[gMASK]", "<sop>"


def callable_tools(asked: ApiRequest) -> Sequence[Any]:
    """The declared tools that `tool_choice` leaves."""
    functions = asked.prompt.tools if isinstance(asked.prompt, Chat) else []
    if (names := asked.tool_choice.names) is not None:
        wanted = set(names)
        if unknown := wanted - {function["name"] for function in functions}:
            cause = f"tool_choice names {min(unknown)[:128]!r}, which is not one of the client's own tools."
            raise RequestError(f"{cause} Declare it in tools, or use auto.", "tool_choice")
        functions = [function for function in functions if function["name"] in wanted]
    if asked.tool_choice.required and not functions:
        cause = "tool_choice requires a call, but there are no tools that this server can call."
        raise RequestError(f"{cause} Declare a function in tools, or use auto.", "tool_choice")
    return functions


def encode_prompt(
    asked: ApiRequest, tokenizer: ChatTokenizer, options: RequestDefaults, token_limit: int | None = None
) -> Prompt:
    chat = asked.prompt
    if isinstance(chat, str):
        return Prompt(tokenizer.encode(chat, token_limit=token_limit), thinking=False)
    if not isinstance(chat, Chat):
        check_token_ids(chat, tokenizer.size, "prompt")
        return Prompt(list(chat), thinking=False)
    return tokenizer.encode_chat(
        list(without_billing_lines(normalize_messages(chat.messages))),
        # A forced call leaves the prompt alone, so that the cached prefix still serves.
        chat.tools if asked.tool_choice.required else callable_tools(asked),
        enable_thinking=(options.thinking or None) if chat.thinking is None else chat.thinking,
        reasoning_effort=chat.effort,
        clear_thinking=not options.keep_reasoning if chat.clear_thinking is None else chat.clear_thinking,
        add_generation_prompt=chat.add_generation_prompt and not chat.continued,
        token_limit=token_limit,
    )


def build_requests(
    asked: ApiRequest, tokenizer: ChatTokenizer, options: RequestDefaults, defaults: Sampling, context: int, note: str
) -> list[Request]:
    """A request for each choice of each prompt. The work grows with the request, so keep it off the event loop."""
    try:
        return _build_requests(asked, tokenizer, options, defaults, context)
    except RequestError as error:
        param = asked.field_names.get(error.param or "", error.param)
        lead = f"{param}: " if error.param == "response_format" else ""  # Anthropic's errors have only a message.
        end = note if error.code == "context_length_exceeded" else ""  # It says what limits the context.
        raise RequestError(f"{lead}{error}{end}", param, error.code) from None


def _build_requests(
    asked: ApiRequest, tokenizer: ChatTokenizer, options: RequestDefaults, defaults: Sampling, context: int
) -> list[Request]:
    _check_stops_and_bias(asked, tokenizer)
    tools, chat = callable_tools(asked), asked.prompt if isinstance(asked.prompt, Chat) else None
    prompts = _fitting_prompts(asked, tokenizer, options, context)
    prompt = prompts[0][0]
    schema = None if asked.schema is None else json.dumps(asked.schema)
    callable_names = {function["name"] for function in tools}
    enforced = {name: lark for name, lark in asked.enforced_tools.items() if name in callable_names}
    budget = options.thinking_budget if asked.reasoning_budget is None else asked.reasoning_budget
    request = Request(
        prompt.ids,
        max_tokens=min(context if asked.max_tokens is None else asked.max_tokens, options.max_tokens or context),
        sampling=defaults.overridden({**options.sampling, **asked.sampling}),
        stop_ids=frozenset(asked.stop_ids) | (frozenset() if asked.ignore_eos else tokenizer.stop_ids),
        reply=ReplyFormat(
            is_chat=chat is not None,
            thinking=prompt.thinking,
            continued=chat is not None and chat.continued,
            tools=tools,
            one_call=not asked.tool_choice.parallel,
            stop_strings=asked.stop,
        ),
        grammar=Grammar(schema, asked.tool_choice.required, budget, enforced_tools=enforced, regex=asked.regex),
        top_logprobs=asked.top_logprobs,
        reply_id=asked.reply_id,
        score_prompt=asked.echo and asked.top_logprobs is not None,
    )
    check_constraint(request, tokenizer)
    return [
        replace(
            request,
            prompt=each.ids,
            prompt_index=index,
            sampling=_reseeded(request.sampling, choice),
            reply=replace(
                request.reply,
                thinking=each.thinking if chat or budget is None else _ends_in_reasoning(each.ids, tokenizer),
                echo_from=added if asked.echo else None,
            ),
        )
        for index, (each, added) in enumerate(prompts)
        for choice in range(asked.choices)
    ]


def _ends_in_reasoning(ids: Sequence[int], tokenizer: ChatTokenizer) -> bool:
    """Whether a raw prompt leaves a <think> open, for a budget to close."""
    opener, closer = (tokenizer.vocabulary.token_id(tag) for tag in (THINK, THINK_END))
    return next((token == opener for token in reversed(ids) if token in (opener, closer)), False)


def missing_bos(ids: Sequence[int], tokenizer: ChatTokenizer) -> list[int]:
    """What must come before `ids` for them to start with [gMASK]<sop>."""
    mask, sop = (tokenizer.vocabulary.special_ids[name] for name in BOS)
    first = ids[0] if ids else None
    return [] if first == mask else [mask] if first == sop else [mask, sop]


def _fitting_prompts(
    asked: ApiRequest, tokenizer: ChatTokenizer, options: RequestDefaults, context: int
) -> list[tuple[Prompt, int]]:
    """Each prompt, with the number of tokens that were added at its start."""
    prompts, tokens, limit = [], 0, counting_limit(context)
    for source in (asked.prompt, *asked.more_prompts):
        try:
            prompt = encode_prompt(replace(asked, prompt=source), tokenizer, options, limit)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            raise _overflow(limit, context, ", and counting stopped there") from None
        bos = missing_bos(prompt.ids, tokenizer) if asked.add_bos else []
        if len(ids := bos + prompt.ids) >= context:
            raise _overflow(len(ids), context)
        check_prompt_length(len(ids), context)  # It may be empty.
        prompts.append((replace(prompt, ids=ids), len(bos)))
        if (tokens := tokens + len(ids)) > max(MAX_COUNTED_TOKENS, context):
            raise RequestError(
                f"The prompts have more than {MAX_COUNTED_TOKENS:,} tokens in all. Send fewer.", "prompt"
            )
    if asked.echo and (values := tokens * asked.choices * (1 + (asked.top_logprobs or 0))) > MAX_ECHOED_VALUES:
        raise RequestError(
            f"echo would return {values:,} tokens and top log-probabilities, and the limit is {MAX_ECHOED_VALUES:,}. "
            "Lower logprobs or n, or send fewer prompts.",
            "echo",
        )
    return prompts


def _overflow(tokens: int, context: int, note: str = "") -> RequestError:
    """Agents look for Anthropic's or OpenAI's words, and shorten the conversation when they see them."""
    sign = ">" if tokens > context else "="
    return RequestError(
        f"prompt is too long: {tokens} tokens {sign} {context} maximum{note}. "
        f"This model's maximum context length is {context} tokens, and the prompt with its reply exceeds the context "
        "window. Shorten it, or raise --context-length.",
        "prompt",
        "context_length_exceeded",
    )


def _check_stops_and_bias(asked: ApiRequest, tokenizer: ChatTokenizer) -> None:
    check_token_ids(asked.stop_ids, tokenizer.size, "stop_token_ids")
    check_token_ids(asked.sampling.get("logit_bias", ()), tokenizer.size, "logit_bias")
    if sum(map(len, asked.stop)) > MAX_STOP_CHARACTERS:
        name = asked.field_names.get("stop", "stop")
        raise RequestError(f"{name} may have {MAX_STOP_CHARACTERS:,} characters in all. Send fewer.", name)
    if (asked.schema is not None or asked.regex is not None) and asked.ignore_eos:
        raise RequestError("A reply in a set format ends with a stop token, so leave out ignore_eos.", "ignore_eos")


def _reseeded(sampling: Sampling, index: int) -> Sampling:
    return sampling if sampling.seed is None else replace(sampling, seed=(sampling.seed + index) % 2**64)
