"""What a caller asks of the engine. It is all plain data, so the state of a reply can be rebuilt from its tokens."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from mlxglm.engine.outputs import Token
from mlxglm.errors import RequestError

RANDOM_SEEDS = (-1, 0xFFFFFFFF)  # The second is how llama.cpp reports the first.


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: bias, penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0  # on generated tokens
    frequency_penalty: float = 0.0  # on generated tokens
    repetition_penalty: float = 1.0  # on the prompt's tokens too
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # Each penalty sees only this many of the last tokens. None is all of them.
    presence_context_size: int | None = None
    frequency_context_size: int | None = None
    repetition_context_size: int | None = None

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """A copy with the values that a user chose. A seed in RANDOM_SEEDS counts as no seed."""
        sampling = replace(self, **values)
        return replace(sampling, seed=None) if sampling.seed in RANDOM_SEEDS else sampling


@dataclass(frozen=True)
class ReplyFormat:
    """How the reply's text is read, and which text ends it."""

    is_chat: bool = False  # It is parsed into reasoning, content and tool calls.
    thinking: bool = False  # It starts with reasoning.
    continued: bool = False  # It continues an assistant message that the client began.
    tools: Sequence[Any] = ()  # the functions that may be called
    one_call: bool = False
    stop_strings: Sequence[str] = ()
    echo_from: int | None = None  # The prompt's tokens from this one on are repeated before the reply.


@dataclass(frozen=True)
class Grammar:
    """The source of the constraint on the reply's tokens."""

    schema: str | None = None  # a JSON schema, as text
    call_required: bool = False
    reasoning_budget: int | None = None  # in tokens
    forced_tokens: Sequence[int] = ()  # The reply starts with these.
    # The tools whose calls are constrained: by a Lark grammar for their one argument, or with None by their schema.
    enforced_tools: Mapping[str, str | None] = field(default_factory=dict)
    regex: str | None = None  # in place of a schema


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # clamped to the room left in the context; 0 only scores or caches the prompt
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    reply: ReplyFormat = field(default_factory=ReplyFormat)
    grammar: Grammar = field(default_factory=Grammar)
    top_logprobs: int | None = None  # None reports no log-probabilities, 0 only the chosen token's
    pin: bool = False  # keep the prompt in the disk cache until it is cleared
    reply_id: str = field(default_factory=secrets.token_hex)  # An API derives every id in its answer from this.
    generated: Sequence[Token] = ()  # the log of an earlier run with the same seed, from which the reply goes on
    owners: Sequence[str] = ()  # ids without spaces. Deleting any of them takes its text out of the prompt cache.
    score_prompt: bool = False  # Report the log-probabilities of the prompt's own tokens, with `top_logprobs`.
    scored: Sequence[Token] = ()  # the scores of an earlier run, from which scoring goes on
    prompt_index: int = 0  # among the prompts of one API request. The choices of a prompt share it.

    def token_limit(self, context: int) -> int:
        """The most tokens that its reply can have in this context."""
        return min(context - len(self.prompt), context if self.max_tokens is None else self.max_tokens)

    def seeded(self) -> "Request":
        """A copy that has a seed, random if need be, so that another run of it gives the same tokens."""
        seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed
        return replace(self, sampling=replace(self.sampling, seed=seed))


def counting_limit(context: int) -> int:
    """A prompt that is too long is counted exactly up to this many tokens."""
    return max(2 * context, 1 << 16)


def check_prompt_length(tokens: int, context: int, note: str = "") -> None:
    """`note` follows the refusal of a prompt that is too long."""
    if not tokens:
        raise RequestError("The prompt is empty.", "prompt")
    if tokens >= context:
        raise RequestError(
            f"The prompt has {tokens} tokens, which leaves no room for a reply in the context of {context}. "
            f"Shorten it, or raise --context-length.{note}",
            "prompt",
            "context_length_exceeded",
        )
