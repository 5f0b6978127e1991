"""Constraints on a reply: JSON that fits a schema, a forced tool call, and a bound on the reasoning before them."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from mlxglm.chat.parser import CALL, CALL_END, KEY, THINK_END
from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.chat.vocabulary import Vocabulary
from mlxglm.engine.request import Request
from mlxglm.errors import RequestError

Mask = NDArray[np.bool_]

MAX_GRAMMAR_CHARACTERS = 1 << 18
TRIAL_SECONDS = 10
# On a smaller stack than any of our own threads has, so that what passes here passes there.
_TRIAL = """
import resource, sys, threading, llguidance
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1 << 20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


class Constraint(Protocol):
    """Limits which token may come next. It sees only final tokens, never drafts, so it needs no rollback."""

    def allowed(self) -> Mask | None:
        """One flag for each id that has a token, or None while any may follow."""

    def advance(self, token: int) -> None: ...


def build_constraint(request: Request, tokenizer: ChatTokenizer) -> Constraint | None:
    """A new constraint, in its state before the reply's first token."""
    grammar, tools = request.grammar, request.reply.tools
    if grammar.forced_tokens:
        return ForcedStart([grammar.forced_tokens], tokenizer.size)
    answer: Constraint | None = None
    if grammar.call_required or (tools and grammar.schema is not None):
        answer = call = ForcedStart(call_openings(tokenizer, (tool["name"] for tool in tools)), tokenizer.size)
    if grammar.schema is not None and not grammar.call_required:
        reply = compile_schema(grammar.schema, tokenizer).copy()
        answer = CallOrJson(call, reply) if tools else reply
    if request.reply.thinking and (answer is not None or grammar.reasoning_budget is not None):
        return AfterReasoning(tokenizer, answer, grammar.reasoning_budget, calls=bool(tools))
    return answer


@lru_cache(32)
def compile_schema(schema: str, tokenizer: ChatTokenizer) -> "JsonReply":
    """Raises `RequestError` for a schema that cannot be enforced. The result is shared: advance only a copy.

    It can take seconds, so the server calls it before it submits a request, and the engine finds the result here.
    """
    try:
        # Free whitespace lets a model pad for ever, and each token of indentation costs a sweep of experts.
        grammar = LLMatcher.grammar_from_json_schema(
            schema, overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        )
    except ValueError as error:
        raise RequestError(f"The JSON schema cannot be read: {error}", "response_format") from None
    if len(grammar) > MAX_GRAMMAR_CHARACTERS or not _survives_trial(grammar):
        raise RequestError("The JSON schema is too large or too intricate. Simplify it.", "response_format")
    reply = JsonReply(LLMatcher(_trie(tokenizer), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)))
    reply.allowed()  # Some faults show only in the first mask.
    return reply


@lru_cache(1)
def _trie(tokenizer: ChatTokenizer) -> LLTokenizer:
    stops = sorted(tokenizer.stop_ids)
    return LLTokenizer(TokenizerWrapper(_Tokens(tokenizer.vocabulary, stops[0])), eos_token=stops)


def _survives_trial(grammar: str) -> bool:
    """Compiles in a process of its own first. A long chain of `$ref`s overflows llguidance's stack, and would take
    the server with it; nor could a thread be stopped if the work had no end.
    """
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        return not subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=TRIAL_SECONDS
        ).returncode
    except subprocess.TimeoutExpired:
        return False


class _Tokens:
    """A vocabulary in the form that llguidance asks for, which spares it a second copy of the tokenizer."""

    def __init__(self, vocabulary: Vocabulary, eos_token_id: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id, self.bos_token_id = eos_token_id, None
        self.tokens = [vocabulary.token_bytes(token) for token in range(vocabulary.size)]
        self.special_token_ids = list(vocabulary.special_ids.values())

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode([text.decode()])


class JsonReply:
    """One JSON value, then a stop token."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "JsonReply":
        return JsonReply(self._matcher.deep_copy())

    def allowed(self) -> Mask:
        mask: Mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            raise RequestError(f"The JSON schema cannot be enforced: {self._matcher.get_error()}", "response_format")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def call_openings(tokenizer: ChatTokenizer, names: Iterable[str]) -> list[list[int]]:
    """The ways to begin a call of one of `names`, up to the token after the name, which may be a stop."""
    encode = tokenizer.vocabulary.encode
    followers = [*encode([KEY, CALL_END]), *tokenizer.stop_ids]
    return [[*start, follower] for start in (encode([CALL, name]) for name in names) for follower in followers]


class ForcedStart:
    """Allows one of `openings`, and then anything."""

    def __init__(self, openings: Sequence[Sequence[int]], size: int) -> None:
        self._rests = openings
        self._size = size

    def allowed(self) -> Mask | None:
        return _only([rest[0] for rest in self._rests], self._size) if self._rests else None

    def advance(self, token: int) -> None:
        self._rests = [rest[1:] for rest in self._rests if rest[0] == token and len(rest) > 1]


class CallOrJson:
    """For a request with both tools and a schema: the first token chooses."""

    def __init__(self, call: ForcedStart, reply: JsonReply) -> None:
        self._call, self._reply = call, reply
        self._chosen: Constraint | None = None

    def allowed(self) -> Mask | None:
        if self._chosen is not None:
            return self._chosen.allowed()
        call = self._call.allowed()
        return None if call is None else call | self._reply.allowed()

    def advance(self, token: int) -> None:
        if self._chosen is None:
            call = self._call.allowed()
            self._chosen = self._call if call is None or call[token] else self._reply
        self._chosen.advance(token)


class AfterReasoning:
    """Free reasoning of at most `budget` tokens, and then `answer`. A model that owes an answer may not stop first.

    GLM-5.2 sometimes starts a call without closing its reasoning; where `calls` are permitted, that begins the answer.
    """

    def __init__(self, tokenizer: ChatTokenizer, answer: Constraint | None, budget: int | None, calls: bool) -> None:
        self._answer, self._budget = answer, budget
        self._size = tokenizer.size
        (self._closer,) = tokenizer.encode(THINK_END)
        self._call = tokenizer.encode(CALL)[0] if calls else None
        self._no_stop = None if answer is None else ~_only(list(tokenizer.stop_ids), tokenizer.size)
        self._reasoning = True
        self._spent = 0

    def allowed(self) -> Mask | None:
        if not self._reasoning:
            return None if self._answer is None else self._answer.allowed()
        return _only([self._closer], self._size) if self._spent == self._budget else self._no_stop

    def advance(self, token: int) -> None:
        if self._reasoning and token != self._call:
            self._reasoning = token != self._closer
            self._spent += 1
            return
        self._reasoning = False
        if self._answer is not None:
            self._answer.advance(token)


def _only(tokens: list[int], size: int) -> Mask:
    mask = np.zeros(size, np.bool_)
    mask[tokens] = True
    return mask
