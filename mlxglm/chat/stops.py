"""Stop strings, which may span tokens."""

from collections.abc import Iterable


class StopMatcher:
    """Passes text on until a stop string is complete. The stop string and all after it are dropped."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        if self.matched is not None:
            return ""
        text = self._held + text
        # The match that ends first wins, as it would if the text came one character at a time.
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            _, start, self.matched = min(matches)
            self._held = ""
            return text[:start]
        undecided = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[undecided:]
        return text[:undecided]

    def finish(self) -> str:
        """The text that was held back as the possible start of a stop string."""
        held, self._held = self._held, ""
        return held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that is a start of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
