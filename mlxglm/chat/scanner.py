"""Reads text that is still arriving, as markers and the text between them."""

from collections.abc import Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
"""A computation that yields whenever it needs more text, and returns a `T`."""

END = ""


class Scanner:
    """Every marker starts with `<`. Only the start of one is ever read twice."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self.ended = False

    def append(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def read(self, markers: Sequence[str]) -> Waits[str]:
        """One of `markers`, a lone `<`, text without a `<`, or `END`."""
        while not self.ended and self.could_become(markers):
            yield
        text, start = self._text, self._position
        if text.startswith("<", start):
            self._position += next((len(marker) for marker in markers if text.startswith(marker, start)), 1)
        else:
            end = text.find("<", start)
            self._position = len(text) if end < 0 else end
        return text[start : self._position]

    def unread(self, piece: str) -> None:
        """Put back what the last `read` gave."""
        self._position -= len(piece)

    def could_become(self, markers: Sequence[str]) -> bool:
        """Whether all that is left is nothing, or only the start of a marker."""
        left = len(self._text) - self._position
        return left == 0 or any(left < len(m) and m.startswith(self._text[self._position :]) for m in markers)
