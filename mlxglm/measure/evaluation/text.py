"""The text that is scored, as tokens."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from mlxglm.chat import ChatTokenizer
from mlxglm.errors import RequestError

SAMPLE = Path(__file__).with_name("sample.txt")
OPENING = "[gMASK]<sop>"  # GLM was trained with these two tokens before every text.
OPENING_TOKENS = 2
DEFAULT_TOKENS = 2000  # With the opening they fit the context of a checkpoint that has no indexer.
_CHARACTERS_PER_TOKEN = 256  # at most. Tokenizing the rest of a large file would take gigabytes.


class ScoredText(NamedTuple):
    ids: list[int]  # the opening, and then the tokens that are scored
    text_sha256: str  # of the whole text, however much of it is scored
    tokenizer_sha256: str

    @property
    def targets(self) -> list[int]:
        return self.ids[OPENING_TOKENS:]


def tokenize(content: str, tokenizer: ChatTokenizer, tokens: int) -> ScoredText:
    """The first `tokens` of a text, or all that it has. Every kind of line end counts as a newline."""
    content = content.replace("\r\n", "\n").replace("\r", "\n").removeprefix(OPENING)
    if not content.strip():
        raise RequestError(f"The text has nothing to score after {OPENING}.")
    ids = tokenizer.encode(OPENING + content[: (tokens + 1) * _CHARACTERS_PER_TOKEN])
    return ScoredText(ids[: OPENING_TOKENS + tokens], hashlib.sha256(content.encode()).hexdigest(), _hash_of(tokenizer))


def _hash_of(tokenizer: ChatTokenizer) -> str:
    """A hash of the vocabulary up to the last role's token. Formats differ in how they pad it after that."""
    vocabulary = tokenizer.vocabulary
    spellings = (vocabulary.token_bytes(i).hex() for i in range(vocabulary.special_ids["<|observation|>"] + 1))
    return hashlib.sha256(" ".join(spellings).encode()).hexdigest()
