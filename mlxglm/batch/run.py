"""A batch from start to end: check the input, load the model if it is needed, and answer what is left."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mlxglm.api.request import RequestDefaults
from mlxglm.batch.adapter import BatchAdapter
from mlxglm.batch.errors import BatchError, InputChangedError
from mlxglm.batch.ids import tag_of
from mlxglm.batch.input import Entry, Line, quoted
from mlxglm.batch.ledger import Ledger, open_ledger
from mlxglm.batch.status import ShowStatus, Status
from mlxglm.batch.window import Window, batch_settings
from mlxglm.chat import ChatTokenizer
from mlxglm.engine.engine import Engine
from mlxglm.engine.request import Request, Sampling
from mlxglm.errors import MlxglmError, RequestError
from mlxglm.formats.chat_data import read_source
from mlxglm.formats.opening import open_checkpoint
from mlxglm.plan.footprint import measure_footprint
from mlxglm.plan.machine import this_machine
from mlxglm.plan.memory import Plan, plan_memory
from mlxglm.settings import Settings
from mlxglm.sizes import format_duration

log = logging.getLogger(__name__)

MAX_SHOWN_ERRORS = 5
LoadEngine = Callable[[Settings], Engine]


class Job(NamedTuple):
    source: Path
    output: Path
    defaults: RequestDefaults
    chat_template: Path | None


def run_job(
    job: Job, location: Path, settings: Settings, tokenizer: ChatTokenizer, load: LoadEngine, show: ShowStatus
) -> None:
    """Answers what is left of the job. `load` is called only if a request needs the model."""
    checkpoint, settings = open_checkpoint(location), batch_settings(settings)
    fingerprint, footprint = checkpoint.identity(on_any_disk=True), measure_footprint(checkpoint)
    del checkpoint  # The engine opens its own, and the plan has room for one.
    with open_ledger(job.source, job.output, fingerprint, _spell_flags(job, settings.skip_below)) as ledger:
        status = ledger.status
        if status.done == status.total:
            ledger.journal.remove()
            return _conclude(status, job.output, "Nothing is left to do. ")
        plan = plan_memory(footprint, this_machine(), settings).require_fit()
        adapter = BatchAdapter(tokenizer, job.defaults, plan.context_note)
        try:
            BatchRun(ledger, adapter, plan, load, show).finish()
        except (MlxglmError, KeyboardInterrupt, SystemExit):
            log.info("Stopped with %s requests done. Run it again to go on.", f"{status.done:,} of {status.total:,}")
            raise
        return _conclude(status, job.output)


def _conclude(status: Status, output: Path, text: str = "") -> None:
    """Logs the outcome, and raises BatchError if every request failed."""
    text += f"{output} answers {status.done:,} of {status.total:,} requests, {status.failed:,} with an error."
    speed = f"{format_duration(status.seconds)}, at {status.tokens_per_second:.2f} tok/s"
    log.info("%s%s", text, f" This run generated {status.tokens:,} tokens in {speed}." if status.tokens else "")
    if status.failed == status.total:
        raise BatchError(
            f"No request succeeded: {output} gives the cause for each. "
            "Correct the requests, or delete that file, and run the command again."
        )


def _spell_flags(job: Job, skip_below: float) -> str:
    """The flags that shape an answer, in a fixed spelling. Each result's id has its hash."""
    defaults, template = job.defaults, job.chat_template
    given = {
        "thinking": "on" if defaults.thinking else "off",
        "max_tokens": defaults.max_tokens,
        "thinking_budget": defaults.thinking_budget,
        "keep_reasoning": "on" if defaults.keep_reasoning else None,
        "skip_below": skip_below or None,
        "chat_template": template and f"(hash {tag_of(read_source(template, 'Put it back.').text)})",
    }
    named = sorted({**given, **defaults.sampling}.items())
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in named if value is not None)


class BatchRun:
    def __init__(self, ledger: Ledger, adapter: BatchAdapter, plan: Plan, load: LoadEngine, show: ShowStatus) -> None:
        """`plan` is the one that the engine is expected to have."""
        self._ledger, self._adapter, self._load, self._show = ledger, adapter, load, show
        self._settings, self._context = plan.settings, plan.context_length
        self._window: Window | None = None

    def finish(self) -> None:
        """Returns when every request of the input, as it then is, has its line in the output."""
        ledger = self._ledger
        ledger.journal.start()
        with ExitStack() as loaded:
            while not self._answer_all(loaded):
                log.warning("%s has changed. Checking it again.", ledger.source.path)
                ledger.source.wait_until_saved()
                ledger.reconcile(ledger.index.fill(ledger.source))
            ledger.output.check()
            ledger.journal.remove()

    def _answer_all(self, loaded: ExitStack) -> bool:
        """Returns False if the input changed meanwhile. The engine, once it is needed, is entered into `loaded`."""
        ledger = self._ledger
        try:
            self._check()
            ledger.status.stage = "answering"
            if ledger.status.replies_left:
                if self._window is None:
                    engine = loaded.enter_context(self._load(self._settings))
                    self._window = Window(engine, self._settings.batch, ledger, self._adapter, self._show)
                    if self._context != engine.plan.context_length:  # The free memory has changed since the check.
                        self._context = engine.plan.context_length
                        ledger.reconcile(ledger.index.fill(ledger.source))
                        return self._answer_all(loaded)
                # The invalid ones come last, so that until then they can be put right without touching the output.
                entries = chain(ledger.index.unanswered(valid=True), ledger.index.unanswered(valid=False))
                self._window.run(entries)
            else:
                self._refuse_all()
        except InputChangedError:
            return False
        return ledger.status.done == ledger.status.total and not ledger.source.has_changed()

    def _check(self) -> None:
        """Finds which of the unanswered requests are valid, and reports the others."""
        ledger, status, invalid, begun = self._ledger, self._ledger.status, 0, 0
        status.stage, status.checked, status.replies_left, status.token_limit_left = "checking", status.done, 0, 0
        for entry in ledger.index.unanswered(valid=False):
            line = ledger.source.read(entry)
            try:
                requests = self._requests(entry, line)
            except RequestError as error:
                if (invalid := invalid + 1) <= MAX_SHOWN_ERRORS:
                    where = f"{ledger.source.path}, line {entry.number} ({quoted(line.custom_id)})"
                    log.warning("%s: %s", where, error)
            else:
                token_limit = sum(request.token_limit(self._context) for request in requests)
                ledger.index.mark_valid(entry, token_limit)
                status.replies_left += 1
                status.token_limit_left += token_limit
                begun += ledger.journal.begun(entry.digest) is not None
            status.checked += 1
            self._show(status)
        counts = {"answered": status.done, "to go on": begun, "to start": status.replies_left - begun}
        parts = [f"{count:,} {name}" for name, count in counts.items() if count]
        log.info("Requests in %s: %s.", ledger.source.path, ", ".join([*parts, f"{invalid:,} invalid"]))

    def _requests(self, entry: Entry, line: Line) -> list[Request]:
        """Raises RequestError for an invalid request, and BatchError where going on would cut a reply's tokens off."""
        journal = self._ledger.journal
        if (begun := journal.begun(entry.digest)) is None:
            return self._adapter.requests(line, Sampling(), self._context)
        if (tokens := max(len(each.prompt) + len(each.generated) for each in begun.resumed())) > self._context:
            raise BatchError(
                f"The unfinished reply to {quoted(line.custom_id)} has {tokens:,} tokens with its prompt, but the "
                f"context is now {self._context:,}. Raise --context-length, or delete {journal.path} to start the "
                "unfinished replies again."
            )
        return begun.resumed()

    def _refuse_all(self) -> None:
        """Writes the error lines of an input that has no valid request left, which needs no model."""
        ledger = self._ledger
        for entry in ledger.index.unanswered(valid=False):
            try:
                self._requests(entry, ledger.source.read(entry))
            except RequestError as error:
                ledger.refuse(entry, error)
