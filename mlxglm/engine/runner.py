"""Runs a batch on the model, and returns an outcome for each sequence."""

import logging
import math
import time
from itertools import chain

import mlx.core as mx
import numpy as np

from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.context import Context, Prefill
from mlxglm.engine.grammar import build_constraint
from mlxglm.engine.outputs import Outcome, Progress, Stats, Token
from mlxglm.engine.sampler import Sampler, scored_token
from mlxglm.engine.scheduler import Batch
from mlxglm.engine.sequence import Sequence
from mlxglm.engine.speculative.proposer import Proposer
from mlxglm.errors import FileChangedError, NonFiniteError, PeerError, ReadError, ShutdownError
from mlxglm.loading.build import Loaded
from mlxglm.model.cache import KVCache
from mlxglm.model.scoring import logprob_tiles
from mlxglm.ops.host import to_host
from mlxglm.ops.pacing import join
from mlxglm.prompt_cache.cache import PromptCache

log = logging.getLogger(__name__)

SAVE_SECONDS = 60  # An unfinished prefill is saved this often.
MIN_PAUSE_TOKENS = 64
MAX_PENDING_STEPS = 32  # of decoding, before the MTP cache is filled

Outcomes = dict[Sequence, Outcome]


class ModelRunner:
    """Owns the model and the KV caches, and never changes a sequence. If a step raises, no cache has grown."""

    def __init__(self, loaded: Loaded, tokenizer: ChatTokenizer, prompt_cache: PromptCache | None) -> None:
        self.loaded, self._model, settings = loaded, loaded.model, loaded.plan.settings
        self._tokenizer, self._prompt_cache = tokenizer, prompt_cache
        self._token_count = min(tokenizer.size, loaded.model.config.vocab)
        self._saves_finished_prompts = settings.prompt_cache != "unfinished"
        self._skip_below = settings.skip_below
        self._proposer = Proposer(loaded.model, settings)
        self._contexts: dict[Sequence, Context] = {}

    def start(self, sequence: Sequence) -> Outcome:
        """Gives the sequence a KV cache, with the longest prefix that the prompt cache has."""
        self.loaded.sources.check()
        self.loaded.sources.check_records()
        model, request = self._model, sequence.request
        sampler = Sampler(request, self._token_count, build_constraint(request, self._tokenizer))
        sampler.replay(token.id for token in sequence.log)
        cache, epoch = KVCache(model.kv_dtype, model.pool, sequence.max_length), 0
        if self._prompt_cache:
            epoch = self._prompt_cache.epoch()
            cache = self._prompt_cache.restore(sequence.token_ids, cache, sequence.claim, sequence.restorable)
        cache.reserve(len(sequence.token_ids))
        context = Context(sequence, cache, sampler, model.mtp, epoch)
        self._contexts[sequence] = context
        first_start = Stats() if sequence.progress else Stats(cached_tokens=context.restored)
        return Outcome(Progress(0.0, None, context.restored), context.restored, stats=first_start)

    def run(self, batch: Batch) -> Outcomes:
        """Runs one layer of a prefill, or a whole decoding step."""
        contexts = {self._contexts[sequence]: count for sequence, count in batch.tokens.items()}
        try:
            return self._prefill(contexts) if batch.is_prefill else self._decode(list(contexts))
        except Exception as error:
            if not isinstance(error, ReadError | PeerError):
                self.loaded.sources.check()  # A changed file would explain it, and can be named.
            raise

    def save(self, sequence: Sequence) -> None:
        """Puts the sequence's KV cache in the prompt cache. Call it after each complete pass of a prefill."""
        context = self._contexts[sequence]
        self._save(context)
        if self._prompt_cache:
            self._prompt_cache.forget_pause(context.prompt)

    def release(self, sequence: Sequence) -> None:
        """Saves what a retry or the next turn can use, and leaves the KV cache to the prompt cache or frees it."""
        if (context := self._contexts.pop(sequence, None)) is None:
            return
        # A failed read or a stop leaves the committed rows sound. After a fault on the GPU, nothing says that they are.
        is_sound = sequence.finish_reason != "error" or isinstance(sequence.error, ReadError | ShutdownError)
        try:
            if context.prefill:
                self._pause(context, keep_in_memory=True)
            elif context.exact_rows > context.saved and is_sound:
                self._save(context)
        finally:
            if context.prefill:
                context.prefill.sweep.drop(context.prefill.segment)
            if self._prompt_cache and is_sound and self._saves_finished_prompts:
                self._prompt_cache.memory.keep(context.cache)
            elif self._prompt_cache:
                self._prompt_cache.memory.drop(context.cache)
            else:
                context.cache.free()

    def _prefill(self, counts: dict[Context, int]) -> Outcomes:
        self._begin_prefills({context: count for context, count in counts.items() if context.prefill is None})
        prefills = {context: context.prefill for context in counts if context.prefill}
        sweep = next(iter(prefills.values())).sweep  # A resumed prefill has a sweep of its own, and they run in turn.
        prefills = {context: prefill for context, prefill in prefills.items() if prefill.sweep is sweep}
        try:
            if not sweep.done:  # A resumed one may have been paused after its last layer.
                sweep.step()
            sweep.settle(checksum := sweep.x.sum())
            self.loaded.sources.check_reads()
            if not math.isfinite(checksum.item()):  # type: ignore[arg-type]
                raise NonFiniteError
            states = dict(zip(sweep.segments, sweep.final_states(), strict=True)) if sweep.done else {}
        except Exception as error:
            for context in prefills:
                is_spoiled = isinstance(error, FileChangedError) and error.was_read
                if isinstance(error, ReadError | PeerError) and not is_spoiled:
                    self._pause(context, keep_in_memory=True)
                context.prefill = None
            sweep.stop()
            raise
        outcomes = {}
        for context, prefill in prefills.items():
            progress = prefill.progress(len(context.sequence.token_ids), context.restored)
            outcomes[context.sequence] = Outcome(progress)
            if sweep.done:
                outcomes[context.sequence] = self._end_prefill(context, states[prefill.segment], progress)
            elif time.monotonic() + prefill.seconds_per_layer >= prefill.saved_at + SAVE_SECONDS:
                prefill.saved_at = time.monotonic()
                self._pause(context, keep_in_memory=False)
        return outcomes

    def _begin_prefills(self, counts: dict[Context, int]) -> None:
        feeds = {}
        for context, count in counts.items():
            tokens, cache = context.sequence.token_ids, context.cache
            if self._prompt_cache and (sweep := self._prompt_cache.resume(tokens, cache, self._model.stack)):
                context.prefill = Prefill(sweep, sweep.segments[0], sweep.layers_done)
            else:
                feeds[context] = cache, tokens[cache.length : cache.length + count]
        if feeds:
            sweep = self._model.begin(list(feeds.values()))
            for context, segment in zip(feeds, sweep.segments, strict=True):
                context.prefill = Prefill(sweep, segment, 0)

    def _end_prefill(self, context: Context, states: mx.array, progress: Progress) -> Outcome:
        """Commits a span. The last span of a prompt also gives the first token."""
        context.prefill, tokens = None, []
        try:
            scores = self._score(context.sequence, context.cache.length, states) if context.sequence.is_scoring else []
            if context.cache.length + states.shape[0] == len(context.sequence.token_ids):
                tokens = context.sampler.verify(to_host(self._model.head(states[-1:])), [])
            context.commit(states)
        except Exception as error:
            return Outcome(error=error)
        return Outcome(progress, context.cache.length, tokens, scores=scores)

    def _score(self, sequence: Sequence, start: int, states: mx.array) -> list[Token]:
        """Scores the prompt's tokens that follow `states`, which begin at `start`, except those already scored."""
        request, done = sequence.request, len(sequence.scores)
        ids = request.prompt[done + 1 : start + states.shape[0] + 1]
        rows = chain.from_iterable(logprob_tiles(self._model, states[done - start :][: len(ids)], self._token_count))
        return [scored_token(token, row, request.top_logprobs or 0) for token, row in zip(ids, rows, strict=True)]

    def _decode(self, contexts: list[Context]) -> Outcomes:
        """One pass verifies every sequence's last token and drafts, and reads each expert once."""
        model, began = self._model, time.perf_counter()
        for context in contexts:
            if len(context.pending_states) >= MAX_PENDING_STEPS:
                context.fill_mtp_cache()
        drafts = dict(zip(contexts, self._proposer.propose(contexts), strict=True))
        verifying, before = time.perf_counter(), model.counters
        feeds = [(c.cache, [c.sequence.token_ids[-1], *draft.tokens]) for c, draft in drafts.items()]
        sweep = model.begin(feeds, skip_below=self._skip_below)
        segments = dict(zip(contexts, sweep.segments, strict=True))
        while not sweep.done:
            for context in [context for context in segments if context.sequence.finished]:
                sweep.drop(segments.pop(context))
            if not segments:
                return {}
            sweep.step()
        states = sweep.final_states()
        sweep.settle(scores := model.head(join(states)))
        logits = to_host(scores)
        self.loaded.sources.check_reads()
        self._proposer.cost_model.observe(used := model.counters - before, time.perf_counter() - verifying)

        outcomes, results = {}, []
        for context, own in zip(segments, states, strict=True):
            (rows, logits), draft = np.split(logits, [own.shape[0]]), drafts[context]
            try:
                tokens = context.sampler.verify(rows, draft.tokens)
                context.commit(own[: len(tokens)], is_exact=not used.skips)
            except Exception as error:
                outcomes[context.sequence] = Outcome(error=error)
                continue
            stats = Stats(drafted=len(draft.tokens), accepted=len(tokens) - 1)
            outcomes[context.sequence] = Outcome(None, context.cache.length, tokens, stats)
            results.append((draft, [token.id for token in tokens]))
        self._proposer.observe(results, time.perf_counter() - began)
        return outcomes

    def _save(self, context: Context) -> None:
        """Fills the MTP cache, and saves the rows unless a file that it read for them has changed."""
        context.fill_mtp_cache()
        try:
            self.loaded.sources.check()
        except FileChangedError as change:
            if change.was_read:
                context.saved = len(context.sequence.token_ids)  # Never try again with these rows.
                return
        tokens, rows, saved = context.sequence.token_ids, context.exact_rows, context.saved
        context.saved = rows
        if (cache := self._cache_for(context)) and (self._saves_finished_prompts or rows < len(context.prompt)):
            rows = min(rows, len(tokens) - 1)  # Drafts may have run past a stop string.
            cache.save(
                tokens, context.cache, rows, context.sequence.claim, saved=saved, pin=context.sequence.request.pin
            )

    def _pause(self, context: Context, *, keep_in_memory: bool) -> None:
        prefill, cache = context.prefill, self._cache_for(context)
        if cache and prefill and prefill.sweep.layers_done and prefill.segment.count >= MIN_PAUSE_TOKENS:
            try:
                claim = context.sequence.claim
                cache.pause(context.prompt, prefill.sweep, prefill.segment, claim, keep_in_memory=keep_in_memory)
            except Exception as error:
                log.warning("Could not save an unfinished prefill: %s", error)

    def _cache_for(self, context: Context) -> PromptCache | None:
        """The prompt cache to save to, or None if the user has since deleted the request or cleared the cache."""
        cache = self._prompt_cache
        return cache if cache and cache.epoch() == context.epoch and not context.sequence.claim.is_revoked else None
