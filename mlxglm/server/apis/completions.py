"""OpenAI's plain completions: a raw prompt in, raw text out."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from mlxglm.engine.reply import Delta, Logprob
from mlxglm.errors import RequestError
from mlxglm.server.api_request import Json
from mlxglm.server.apis.adapter import Events, derive_id
from mlxglm.server.apis.fields import Generating, TopLogprobs
from mlxglm.server.apis.openai import CompletionAdapter, CompletionFields


class _Body(CompletionFields):
    unsupported: ClassVar = {**Generating.unsupported, "suffix": [""]}

    prompt: Any
    echo: bool = False
    logprobs: TopLogprobs | None = None

    def one_prompt(self) -> str | list[int]:
        match self.prompt:
            case str(text) | [str(text)]:
                return text
            case [[*ids]] | [*ids] if all(type(token) is int for token in ids):
                return ids
        raise RequestError("prompt must be one string or one list of token ids. Send a request for each.", "prompt")


@dataclass
class _Choice:
    text: list[str]
    offset: int = 0  # of the next token, in characters from the start of the text
    logprobs: list[tuple[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None


class Completion(CompletionAdapter):
    def __init__(self, body: Json, model_name: str) -> None:
        fields = _Body.read(body)
        prompt = fields.one_prompt()
        self._echo = ""
        if fields.echo:
            if not isinstance(prompt, str) or fields.logprobs is not None:
                raise RequestError("echo works only with a text prompt and without logprobs.", "echo")
            self._echo = prompt
        self.request = replace(fields.base_request(), prompt=prompt, top_logprobs=fields.logprobs)
        super().__init__(fields, derive_id("cmpl-", self.request), model_name, ("text_completion", "text_completion"))
        self._choices = [_Choice([self._echo]) for _ in range(fields.n)]

    def start(self) -> Events:
        return [self.chunk(index, text=self._echo) for index in range(len(self._choices))]

    def add(self, delta: Delta) -> Events:
        choice, text = self._choices[delta.index], delta.reply.content
        choice.text.append(text)
        choice.finish_reason = delta.finish_reason
        if delta.logprob:
            choice.logprobs.append((choice.offset, delta.logprob))
            choice.offset += len(delta.logprob.token.decode(errors="ignore"))
        if text or delta.logprob:
            yield self.chunk(delta.index, text=text, logprobs=_columns(choice.logprobs[-1:]) if delta.logprob else None)
        if delta.finish_reason:
            yield self.chunk(delta.index, text="", finish_reason=delta.finish_reason)

    def keep_alive(self) -> Events:
        return [self.chunk(index, text="") for index, choice in enumerate(self._choices) if not choice.finish_reason]

    def choices(self) -> list[Json]:
        return [
            {
                "index": index,
                "text": "".join(choice.text),
                "logprobs": None if self.request.top_logprobs is None else _columns(choice.logprobs),
                "finish_reason": choice.finish_reason,
            }
            for index, choice in enumerate(self._choices)
        ]


def _columns(rows: list[tuple[int, Logprob]]) -> Json:
    return {
        "tokens": [row.text for _, row in rows],
        "token_logprobs": [row.logprob for _, row in rows],
        "top_logprobs": [{entry.text: entry.logprob for entry in (*row.alternatives, row)} for _, row in rows],
        "text_offset": [offset for offset, _ in rows],
    }
