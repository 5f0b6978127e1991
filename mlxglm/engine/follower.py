"""Following a sequence's log as text."""

import threading
from collections.abc import Generator, Iterator

from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.outputs import Progress
from mlxglm.engine.reply import Delta, ReplyDecoder
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import ShutdownError


class Follower:
    """Reads a sequence's log from its first token, however late it is made. A sequence may have several."""

    def __init__(self, sequence: Sequence, tokenizer: ChatTokenizer, index: int = 0) -> None:
        self.sequence = sequence
        self.done = False  # It has given the last delta.
        self._decoder = ReplyDecoder(sequence.request.reply, tokenizer, index)
        self._progress: Progress | None = None
        self._position = 0

    def read(self) -> Iterator[Progress | Delta]:
        """Gives what is new, without waiting. Raises the error of a sequence that failed or was cancelled."""
        sequence = self.sequence
        finished = sequence.finished  # before the log is read, so that no token is missed
        if (progress := sequence.progress) and progress is not self._progress and not self._position:
            self._progress = progress
            yield progress
        for token in sequence.log[self._position :]:
            delta = self._decoder.feed(token)
            self._position += 1
            self.done = delta.finish_reason is not None
            yield delta
        if finished and not self.done:
            if sequence.finish_reason in ("error", "cancelled"):
                raise sequence.error or ShutdownError("The engine stopped before the reply was complete. Try again.")
            self.done = True
            yield self._decoder.finish(truncated=sequence.finish_reason == "length")


def follow(sequence: Sequence, tokenizer: ChatTokenizer) -> Generator[Progress | Delta, None, None]:
    """Blocks for each update, up to the last delta. Closing the generator cancels the sequence."""
    follower, changed = Follower(sequence, tokenizer), threading.Event()
    sequence.watchers.append(changed.set)
    try:
        while True:
            yield from follower.read()
            if follower.done:
                return
            changed.wait()
            changed.clear()
    finally:
        sequence.cancel()
