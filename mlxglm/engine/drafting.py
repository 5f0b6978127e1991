"""Drafts from the MTP head or from the prompt, and how far each source has earned trust."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlxglm.engine.economy import BreakEven, HeadSwitch, Ratio
from mlxglm.engine.job import Run
from mlxglm.engine.lookup import LONGEST_MATCH
from mlxglm.model.glm import Glm
from mlxglm.model.mtp import MtpHead
from mlxglm.model.tiling import Segment
from mlxglm.ops.host import to_host
from mlxglm.settings import Settings
from mlxglm.tiles import MAX_LOOKUP_TOKENS


@dataclass
class Guess:
    """One source's tokens for one sequence. A token's chance is its claim times the trust that the source earned."""

    tokens: list[int] = field(default_factory=list)
    claims: list[tuple[float, Ratio]] = field(default_factory=list)

    @property
    def chances(self) -> list[float]:
        return [min(claim * trust.value, 0.999) for claim, trust in self.claims]

    def settle(self, actual: Sequence[int]) -> None:
        """Learn from the tokens that came. Even a guess that was not verified shows whether it began right."""
        for token, (claim, trust), truth in zip(self.tokens, self.claims, actual, strict=False):
            trust.add(token == truth, claim)
            if token != truth:
                break


@dataclass
class Draft:
    head: Guess = field(default_factory=Guess)
    lookup: Guess = field(default_factory=Guess)
    tokens: list[int] = field(default_factory=list)  # those that are worth verifying
    copied: bool = False  # they are the lookup's


class Drafter:
    def __init__(self, model: Glm, settings: Settings) -> None:
        self._model, self._depth = model, settings.num_draft_tokens
        self._mtp = model.mtp if self._depth else None
        self._switch = HeadSwitch() if self._mtp and settings.mtp == "auto" else None
        kinds = ("ngram",) if settings.mtp == "off" else ("ngram", "auto")
        self._looks_up = self._depth > 0 and settings.draft_kind in kinds
        self.break_even = BreakEven()
        self._head_trust = Ratio(0.9, 1, memory=0.95)
        self._lookup_trust = [Ratio(2, 2, memory=0.97) for _ in range(LONGEST_MATCH.bit_length() + 1)]

    def propose(self, runs: Sequence[Run]) -> list[Draft]:
        drafts = [Draft(lookup=self._look_up(run) if self._looks_up else Guess()) for run in runs]
        if self._mtp and (self._switch is None or self._switch.use_head):
            self._run_head(self._mtp, {run: d.head for run, d in zip(runs, drafts, strict=True) if run.room > 1})
        for run, draft in zip(runs, drafts, strict=True):
            (guessed, head_speed), (copied, lookup_speed) = (
                self.break_even.best(guess.chances) for guess in (draft.head, draft.lookup)
            )
            draft.copied = lookup_speed > head_speed
            draft.tokens = draft.lookup.tokens[:copied] if draft.copied else draft.head.tokens[:guessed]
            # Nothing follows a stop token, so its row would be wasted.
            stops = (i for i, token in enumerate(draft.tokens) if token in run.job.request.stop_ids)
            del draft.tokens[next(stops, len(draft.tokens)) :]
        return drafts

    def observe(self, outcomes: Sequence[tuple[Draft, list[int]]], seconds: float) -> None:
        """After a step: each draft with the tokens that came, and the time with drafting included."""
        for draft, actual in outcomes:
            draft.head.settle(actual)
            draft.lookup.settle(actual)
        if self._switch and outcomes and not any(draft.copied for draft, _ in outcomes):
            tokens = sum(len(actual) for _, actual in outcomes)
            promising = any(not draft.tokens and draft.head.tokens[:1] == actual[:1] for draft, actual in outcomes)
            self._switch.observe(seconds, len(outcomes), tokens, promising=promising)

    def _look_up(self, run: Run) -> Guess:
        tokens, matched = run.lookup.propose(min(MAX_LOOKUP_TOKENS, run.room - 1))
        lengths = [min(matched + i, LONGEST_MATCH) for i in range(len(tokens))]
        return Guess(tokens, [(n / (n + 2), self._lookup_trust[n.bit_length()]) for n in lengths])

    def _run_head(self, mtp: MtpHead, guesses: dict[Run, Guess]) -> None:
        """Each step feeds the head its own last token and normed state. A chain ends once it cannot pay."""
        for run in guesses:
            run.update_mtp_cache(mtp)
        states = {run: run.last_state for run in guesses if run.last_state is not None}
        for depth in range(self._depth):
            if not states:
                return
            segments = [Segment(run.cache, run.cache.length - 1 + depth, 1) for run in states]
            tokens = [guesses[run].tokens[-1] if depth else run.tokens[-1] for run in states]
            stepped = mtp.step(segments, tokens, mx.concatenate(list(states.values())))
            logits = to_host(self._model.head(stepped))
            chains, states = list(states), {}
            for row, run in enumerate(chains):
                guess, token = guesses[run], int(logits[row].argmax())
                guess.tokens.append(token)
                guess.claims.append((1 / float(np.exp(logits[row] - logits[row, token]).sum()), self._head_trust))
                can_pay = np.prod(guess.chances) > self.break_even.cost(depth + 2)
                if can_pay and depth + 2 < run.room and token not in run.job.request.stop_ids:
                    states[run] = stepped[row : row + 1]
