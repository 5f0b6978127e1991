"""Prompt lookup: proposes the tokens that followed an earlier occurrence of the last n-gram."""

from collections import defaultdict

GRAM = 3
CANDIDATES = 8
LONGEST_MATCH = 64


class NgramProposer:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the live list, which only grows."""
        self._tokens = tokens
        self._ends: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # n-gram -> the positions after it
        self._indexed = GRAM

    def propose(self, limit: int) -> tuple[list[int], int]:
        """Up to `limit` tokens that followed the longest earlier match of the ending, and that match's length."""
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - GRAM : end])].append(end)
        self._indexed = max(self._indexed, len(tokens))
        ends = self._ends.get(tuple(tokens[-GRAM:]))
        if not ends:
            return [], 0
        # The first occurrences are in the prompt, which is what agents copy from.
        length, end = max((self._match_length(end), end) for end in {*ends[:CANDIDATES], *ends[-CANDIDATES:]})
        return tokens[end : end + limit], length

    def _match_length(self, end: int) -> int:
        tokens, length = self._tokens, GRAM
        while length < min(end, LONGEST_MATCH) and tokens[end - length - 1] == tokens[-length - 1]:
            length += 1
        return length
