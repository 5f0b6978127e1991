"""Continuous batching: chooses which sequences run next. It knows nothing of the model."""

from dataclasses import dataclass

from mlxglm.engine.sequence import Sequence
from mlxglm.prompt_cache.keys import BLOCK_TOKENS, shared_length

SHORT_PROMPT_TOKENS = 512  # Prompts up to this long share a pass; a longer one would hold the others up.


@dataclass(eq=False)
class Batch:
    """One forward pass. A prefill is scheduled once for each layer, and a decoding step once in all."""

    tokens: dict[Sequence, int]  # how many each sequence feeds, drafts aside
    is_prefill: bool
    service_seconds: float = 0.0  # how far it is ahead of the other prefills


class Scheduler:
    """Admits sequences in order of arrival. Prefills and decoding get equal time, and prefills share theirs equally."""

    def __init__(self, max_running: int, span_tokens: int, *, caches_prompts: bool) -> None:
        """`span_tokens` is the most that one sequence feeds in a pass."""
        self._max_running, self._span, self._caches_prompts = max_running, span_tokens, caches_prompts
        self._prefill_room = span_tokens * 5 // 4  # A prefill that waits its turn holds less memory than a running one.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._prefills: list[Batch] = []
        self._isolated: set[Sequence] = set()  # They shared a pass that failed, and each runs the next one alone.
        self._prefill_credit = 0.0  # seconds

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove_finished(self) -> list[Sequence]:
        finished = [sequence for sequence in (*self.running, *self.waiting) if sequence.finished]
        for sequence in finished:
            (self.running if sequence in self.running else self.waiting).remove(sequence)
            self._isolated.discard(sequence)
            self._leave_prefill(sequence)
        return finished

    def admit(self) -> Sequence | None:
        """Moves the next sequence that may start from `waiting` to `running`."""
        if len(self.running) >= self._max_running:
            return None
        sequence = next((s for s in self.waiting if not s.finished and not self._awaits_prefix(s)), None)
        if sequence:
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.enter("prefill")
        return sequence

    def schedule(self) -> Batch | None:
        self._form_prefills()
        decoding = self._decoding()
        if self._prefills and (not decoding or self._prefill_credit >= 0):
            return min(self._prefills, key=lambda batch: batch.service_seconds)
        alone = [sequence for sequence in decoding if sequence in self._isolated][:1]
        return Batch(dict.fromkeys(alone or decoding, 1), is_prefill=False) if decoding else None

    def update(self, batch: Batch, seconds: float, complete: list[Sequence]) -> None:
        """Records a step of `batch`, in which the pass ended for the sequences in `complete`."""
        if not batch.is_prefill:
            self._isolated.difference_update(complete)
            self._prefill_credit = self._prefill_credit + seconds if self._prefills else 0.0
            return
        lead = batch.service_seconds
        batch.service_seconds += seconds
        for prefill in self._prefills:
            prefill.service_seconds -= lead  # so that a new prefill starts level with the one that is furthest behind
        self._prefill_credit = self._prefill_credit - seconds if self._decoding() else 0.0
        for sequence in complete:
            self._leave_prefill(sequence)

    def isolate(self, batch: Batch) -> None:
        """Breaks up a batch whose step failed, so that the fault fails only a sequence that meets it alone."""
        for sequence in list(batch.tokens):
            self._isolated.add(sequence)
            self._leave_prefill(sequence)

    def preempt_all(self) -> list[Sequence]:
        """Puts the running sequences back at the head of the queue. Each will go on from its log."""
        preempted, self.running, self._prefills = self.running, [], []
        self.waiting[:0] = preempted
        for sequence in preempted:
            sequence.enter("queued")
        return preempted

    def _decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.state == "decode"]

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether most of its prompt is being computed for another sequence, and will soon be in the prompt cache."""
        tokens = sequence.token_ids
        return self._caches_prompts and any(
            shared_length(other.token_ids, tokens) - other.computed > max(BLOCK_TOKENS, len(tokens) // 2)
            for other in self.running
            if other.state == "prefill"
        )

    def _form_prefills(self) -> None:
        busy = {sequence: count for batch in self._prefills for sequence, count in batch.tokens.items()}
        room, short = self._prefill_room - sum(busy.values()), {}
        for place, sequence in enumerate(self.running):
            count = min(len(sequence.token_ids) - sequence.computed, self._span)
            if sequence.state != "prefill" or sequence in busy:
                continue
            if count > room:
                # Later arrivals get only the room that this one will not need, or they could keep it out for ever.
                later = sum(busy.get(other, 0) for other in self.running[place + 1 :])
                room = min(room, self._prefill_room - count - later)
                continue
            room -= count
            if count <= SHORT_PROMPT_TOKENS and sequence not in self._isolated:
                short[sequence] = count
            else:
                self._prefills.append(Batch({sequence: count}, is_prefill=True))
        if short:
            self._prefills.append(Batch(short, is_prefill=True))

    def _leave_prefill(self, sequence: Sequence) -> None:
        for batch in self._prefills:
            batch.tokens.pop(sequence, None)
        self._prefills = [batch for batch in self._prefills if batch.tokens]
