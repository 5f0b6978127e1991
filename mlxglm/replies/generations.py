"""A generation: a request, the log of its tokens, and its ending. Any process can go on from this record."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from mlxglm.chat.parser import Reply
from mlxglm.engine.outputs import Progress, Stats, Token
from mlxglm.engine.reply import ReplyEnd
from mlxglm.engine.request import Request

# By how often a process has died while a generation got no further:
DEATHS_TO_RUN_ALONE, DEATHS_TO_FAIL = 2, 4


@dataclass(frozen=True)
class Step:
    """A token and what it added to the reply. The text is kept so that reading a reply needs no tokenizer.

    The scores of a prompt come first. A reply that ends by itself has a last step for the text that was held back,
    whose token is the stop token, if there was one.
    """

    token: Token | None = None
    reply: Reply | None = None  # None for a score, and for a token from a batch journal of format 1
    finish_reason: ReplyEnd | None = None
    kind: Literal["score", "token", "last"] = "token"


@dataclass(frozen=True)
class Ending:
    reason: Literal["finished", "cancelled", "failed"]
    message: str = ""  # why it failed
    is_invalid: bool = False  # The failure is the request's own fault.
    stats: Stats | None = None  # of the run that ended it; None if it was not running
    tokens_per_second: float = 0.0


@dataclass(frozen=True)
class Generation:
    id: str
    fingerprint: str  # of the checkpoint
    prompt_tokens: int
    request: Request | None = None  # with its seed, while the reply may have to go on
    background: bool = False  # Any process with the same model goes on with it, when none runs it.
    conversation: str | None = None
    # How often it was given to an engine since it last got further, less the times that the process let go of it.
    # So while it is not running, this counts the deaths of a process that it may have caused.
    attempts: int = 0
    progress: Progress | None = None  # the furthest that its prefill came, with the first run's `cached_tokens`
    steps: tuple[Step, ...] = ()
    ending: Ending | None = None

    @classmethod
    def in_background(cls, id: str, request: Request, fingerprint: str, context_length: int) -> Self:
        """It keeps its limit in this context, so that a later process can tell whether it has as much room."""
        limit = request.token_limit(context_length)
        return cls(id, fingerprint, len(request.prompt), replace(request.seeded(), max_tokens=limit), background=True)

    @property
    def cached_tokens(self) -> int:
        return min(self.prompt_tokens, self.progress.cached_tokens) if self.progress else 0

    @property
    def generated_tokens(self) -> int:
        return sum(step.kind == "token" for step in self.steps)

    @property
    def text(self) -> Reply:
        """The reasoning and the content so far."""
        replies = [step.reply for step in self.steps if step.reply]
        return Reply("".join(each.reasoning for each in replies), "".join(each.content for each in replies))

    def resumed(self) -> Request:
        """The request that goes on from its last token."""
        assert self.request is not None
        scores = [step.token for step in self.steps if step.token and step.kind == "score"]
        tokens = [step.token for step in self.steps if step.token and step.kind != "score"]
        return replace(self.request, scored=scores, generated=tokens)
