"""Following a sequence's log as text."""

import threading
from collections.abc import Generator, Iterator
from dataclasses import replace

from mlxglm.engine.outputs import Progress, Token
from mlxglm.engine.reply import Delta, ReplyDecoder
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import ShutdownError


class Follower:
    """Reads a sequence's log from its first token, however late it is made. A sequence may have several."""

    def __init__(self, sequence: Sequence, index: int = 0, *, with_echo: bool = True) -> None:
        self.sequence = sequence
        self.done = False  # It has given the last delta.
        self._decoder = ReplyDecoder(sequence.request.reply, sequence.tokenizer, index)
        self._progress: Progress | None = None
        self._position = 0
        self._echo_from = sequence.request.reply.echo_from if with_echo else None  # None once the echo has been given

    def read(self) -> Iterator[Progress | Delta]:
        """Gives what is new, without waiting. Raises the error of a sequence that failed or was cancelled."""
        sequence = self.sequence
        finished = sequence.finished  # before the log is read, so that no token is missed
        if (progress := sequence.progress) and progress is not self._progress and not self._position:
            self._progress = progress
            yield progress
        tokens = sequence.log[self._position :]
        if self._echo_from is not None and (tokens or (finished and sequence.finish_reason in ("stop", "length"))):
            prompt, first, self._echo_from = sequence.request.prompt, self._echo_from, None
            unscored = prompt[: len(prompt) - len(sequence.scores)]
            yield self._decoder.echo([*map(Token, unscored), *sequence.scores][first:])
        for token in tokens:
            delta = self._decoder.feed(token)
            self._position += 1
            self.done = delta.finish_reason is not None
            yield delta
        if finished and not self.done:
            if sequence.finish_reason in ("error", "cancelled"):
                raise sequence.error or ShutdownError("The engine stopped before the reply was complete. Try again.")
            self.done = True
            last = self._decoder.finish(truncated=sequence.finish_reason == "length")
            if sequence.request.score_prompt and sequence.stop_token:
                # lm-evaluation-harness drops the last entry as the generated one, even if that was a stop token.
                last = replace(last, logprob=self._decoder.logprob(sequence.stop_token))
            yield last


def follow(sequence: Sequence) -> Generator[Progress | Delta, None, None]:
    """Blocks for each update, up to the last delta. Closing the generator cancels the sequence."""
    follower, changed = Follower(sequence), threading.Event()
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
