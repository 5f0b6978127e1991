"""Grammars compiled by llguidance, and the check that one is safe to compile."""

import hashlib
import json
import re
import signal
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from mlxglm.chat.parser import VALUE_END
from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.chat.vocabulary import Vocabulary
from mlxglm.errors import MlxglmError, RequestError
from mlxglm.system.child import Child, ChildError

Mask = NDArray[np.bool_]

# Free whitespace lets a model pad for ever, and each token of indentation costs a sweep of experts.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_GRAMMAR_CHARACTERS = 1 << 18
TRIAL_CPU_SECONDS = 10.0  # for all of a request's new grammars
MAX_REMEMBERED = 1 << 18  # grammars that have passed

# llguidance's own limits give a mask milliseconds, which wide schemas exceed. These give it about a second.
_LIMITS = LLParserLimits(
    max_items_in_row=1 << 20, step_max_items=1 << 24, step_lexer_fuel=1 << 24, verbose_errors=False
)
_OVER_A_LIMIT = (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| ")
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f\x7f]')

_passed: set[tuple[int, bytes]] = set()


def only(tokens: Iterable[int], size: int) -> Mask:
    mask = np.zeros(size, np.bool_)
    mask[list(tokens)] = True
    return mask


class Matcher:
    """Text that fits a grammar, then a stop token. The grammar must have passed `check_grammars`.

    With `quoted`, the grammar sees each token escaped as in a JSON string, and </arg_value> as a quotation mark.
    So a JSON schema constrains a raw string.
    """

    def __init__(self, grammar: str, tokenizer: ChatTokenizer, *, quoted: bool = False) -> None:
        self._compile = partial(_compile, grammar, tokenizer, quoted)
        self._matcher = self._compile()
        self._tokens: list[int] = []

    def allowed(self) -> Mask:
        bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():  # The lexer keeps every state that a mask has met, up to a limit. Start afresh.
            self._matcher = self._compile()
            self._matcher.consume_tokens(self._tokens)
            bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            raise RequestError(f"The grammar cannot be enforced: {self._matcher.get_error()}")
        mask: Mask = np.frombuffer(bias, np.uint8) != 0
        return mask

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)

    def takes(self, token: int) -> bool:
        """Advances if the token fits, and says whether it did."""
        if fits := self._matcher.validate_tokens([token]) == 1:
            self.advance(token)
        return fits

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()


def check_grammars(grammars: Mapping[str, str], tokenizer: ChatTokenizer, param: str) -> None:
    """Raises `RequestError` for a grammar that cannot be enforced, naming it by its value. It can take seconds."""
    keys = {grammar: (hash(tokenizer), hashlib.sha256(grammar.encode()).digest()) for grammar in grammars}
    if not (new := [grammar for grammar in grammars if keys[grammar] not in _passed]):
        return
    too_large = next((grammar for grammar in new if len(grammar) > MAX_GRAMMAR_CHARACTERS), None)
    if culprit := too_large or _failing_trial(new):
        raise RequestError(f"{grammars[culprit]} is too large or too intricate. Simplify it.", param)
    for grammar in new:
        matcher = _compile(grammar, tokenizer, False)
        matcher.compute_bitmask()  # Some faults show only in the first mask.
        if matcher.is_error():
            cause = _QUOTED_SOURCE.split(matcher.get_error())[0][:1000]
            raise RequestError(f"{grammars[grammar]} cannot be enforced: {cause}", param)
    if len(_passed) > MAX_REMEMBERED:
        _passed.clear()
    _passed.update(keys.values())


def _failing_trial(grammars: list[str]) -> str | None:
    """The first grammar that is over a limit in a child process. Chained `$ref`s overflow llguidance's stack."""
    seconds = TRIAL_CPU_SECONDS
    with closing(Child(Path(__file__).with_name("grammar_trial.py"), "try_grammar")) as child:
        for grammar in grammars:
            try:
                seconds -= float(child.call(json.dumps(grammar).encode(), seconds))
            except ChildError as error:
                if -error.status in _OVER_A_LIMIT:
                    return grammar
                raise MlxglmError(f"The check of a schema {error}. Try again.") from None
    return None


def _compile(grammar: str, tokenizer: ChatTokenizer, quoted: bool) -> LLMatcher:
    """Never cached: copies of a matcher share its lexer, so one reply could use up the states of all later ones."""
    return LLMatcher(_trie(tokenizer, quoted), grammar, log_level=0, limits=_LIMITS)


@lru_cache(2)
def _trie(tokenizer: ChatTokenizer, quoted: bool) -> LLTokenizer:
    stops = sorted(tokenizer.stop_ids)
    tokens = _Tokens(tokenizer.vocabulary, stops[0])
    if quoted:
        longest = max(map(len, tokens.tokens))
        escaped = (_NEEDS_ESCAPE.sub(_escape, spelling) for spelling in tokens.tokens)
        tokens.tokens = [each if len(each) <= longest else b"" for each in escaped]  # A trie's depth is bounded.
        tokens.tokens[tokenizer.encode(VALUE_END)[0]] = b'"'
    return LLTokenizer(TokenizerWrapper(tokens), eos_token=stops)


def _escape(character: re.Match[bytes]) -> bytes:
    return json.dumps(character[0].decode())[1:-1].replace("\x7f", r"\u007f").encode()


class _Tokens:
    """A vocabulary in the form that llguidance asks for, which spares it a second copy of the tokenizer."""

    def __init__(self, vocabulary: Vocabulary, eos_token_id: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id, self.bos_token_id = eos_token_id, None
        self.tokens = [vocabulary.token_bytes(token) for token in range(vocabulary.size)]
        self.special_token_ids = list(vocabulary.special_ids.values())

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode([text.decode()])
