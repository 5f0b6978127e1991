"""From a task to the engine's requests. All that can be refused is refused here, since a prefill takes minutes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlxglm.chat.messages import normalize_tools
from mlxglm.chat.tokenizer import ChatTokenizer, Prompt
from mlxglm.engine.constraints import AfterReasoning, CallOrJson, ForcedStart, JsonCompiler, call_openings
from mlxglm.engine.request import Constraint, Request, Sampling
from mlxglm.errors import RequestError
from mlxglm.server.choice import Choice
from mlxglm.server.options import ServerOptions
from mlxglm.server.task import Chat, Task

MAX_STOP_CHARACTERS = 16_384


@dataclass(frozen=True)
class Prepared:
    request: Request
    choice: Choice


def callable_tools(task: Task) -> Sequence[Any]:
    """The declared tools that `tool_choice` leaves."""
    functions = normalize_tools(task.prompt.tools) if isinstance(task.prompt, Chat) else []
    if (names := task.tool_choice.names) is not None:
        if unknown := set(names) - {function["name"] for function in functions}:
            raise RequestError(f"tool_choice names {min(unknown)[:128]!r}, which is not in tools.", "tool_choice")
        wanted = set(names)
        functions = [function for function in functions if function["name"] in wanted]
    if task.tool_choice.required and not functions:
        raise RequestError("tool_choice requires a call, but there are no tools to call.", "tool_choice")
    return functions


def encode_prompt(task: Task, tokenizer: ChatTokenizer, thinking: bool, token_limit: int | None = None) -> Prompt:
    chat = task.prompt
    if isinstance(chat, str):
        return Prompt(tokenizer.encode(chat, token_limit=token_limit), thinking=False)
    if not isinstance(chat, Chat):
        _check_ids(chat, tokenizer, "prompt")
        return Prompt(list(chat), thinking=False)
    return tokenizer.encode_chat(
        chat.messages,
        # A forced call leaves the prompt alone, so that the cached prefix still serves.
        chat.tools if task.tool_choice.required else callable_tools(task),
        enable_thinking=(thinking or None) if chat.thinking is None else chat.thinking,
        reasoning_effort=chat.template_effort or _template_effort(chat.effort, tokenizer),
        clear_thinking=chat.clear_thinking,
        add_generation_prompt=chat.add_generation_prompt and not chat.continued,
        token_limit=token_limit,
    )


class Preparer:
    """Safe to share between threads. Its work grows with the request, so keep it off the event loop."""

    def __init__(self, tokenizer: ChatTokenizer, options: ServerOptions, sampling: Sampling, context: int) -> None:
        self._tokenizer, self._options, self._context = tokenizer, options, context
        defaults: dict[str, Any] = dict(options.sampling)
        self._sampling = replace(sampling, **defaults)
        self._json = JsonCompiler(tokenizer)

    def prepare(self, task: Task) -> list[Prepared]:
        """One for each choice."""
        self._check(task)
        tools = callable_tools(task)
        # A near miss is left to the engine, which gives the exact count.
        prompt = encode_prompt(task, self._tokenizer, self._options.thinking, token_limit=2 * self._context)
        sampling = replace(self._sampling, **task.sampling)
        request = Request(
            prompt.ids,
            max_tokens=min(task.max_tokens or self._context, self._options.max_tokens or self._context),
            stop_ids=frozenset(task.stop_ids) | (frozenset() if task.ignore_eos else self._tokenizer.stop_ids),
            top_logprobs=task.top_logprobs,
        )
        return [
            Prepared(
                replace(request, sampling=_reseeded(sampling, index), constraint=constraint),
                Choice(index, task, self._tokenizer, prompt.thinking, tools),
            )
            for index, constraint in enumerate(self._constraints(task, prompt.thinking, tools))
        ]

    def _check(self, task: Task) -> None:
        _check_ids(task.stop_ids, self._tokenizer, "stop_token_ids")
        _check_ids(task.sampling.get("logit_bias", ()), self._tokenizer, "logit_bias")
        if sum(map(len, task.stop)) > MAX_STOP_CHARACTERS:
            raise RequestError(f"The stop strings may have {MAX_STOP_CHARACTERS:,} characters in all.", "stop")
        if task.schema is not None and task.ignore_eos:
            raise RequestError("A JSON reply ends with a stop token, so leave out ignore_eos.", "ignore_eos")

    def _constraints(self, task: Task, thinking: bool, tools: Sequence[Any]) -> Iterable[Constraint | None]:
        tokenizer, required = self._tokenizer, task.tool_choice.required
        reply = None if task.schema is None else self._json.compile(task.schema)
        openings = call_openings(tokenizer, (tool["name"] for tool in tools)) if required or reply else []
        for _ in range(task.choices):
            answer: Constraint | None = None
            if required:
                answer = ForcedStart(openings, tokenizer.size)
            elif reply is not None:
                answer = CallOrJson(ForcedStart(openings, tokenizer.size), reply.copy()) if tools else reply.copy()
            if thinking and (answer is not None or task.reasoning_budget is not None):
                answer = AfterReasoning(tokenizer, answer, task.reasoning_budget, calls=bool(tools))
            yield answer


def _template_effort(effort: str | None, tokenizer: ChatTokenizer) -> str | None:
    """A template takes any word that it does not know for its highest effort, and only GLM-5.3's knows "low"."""
    if tokenizer.always_thinks and effort in ("none", "minimal", "low"):
        return "low"
    return "high" if effort in ("low", "medium", "high") else "max" if effort in ("xhigh", "max") else None


def _reseeded(sampling: Sampling, index: int) -> Sampling:
    return sampling if sampling.seed is None else replace(sampling, seed=(sampling.seed + index) % 2**64)


def _check_ids(ids: Iterable[int], tokenizer: ChatTokenizer, param: str) -> None:
    if not all(0 <= token < tokenizer.size for token in ids):
        raise RequestError(f"{param} has a token id outside 0 to {tokenizer.size - 1}.", param)
