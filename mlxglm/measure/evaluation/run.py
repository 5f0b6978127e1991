"""One evaluation: it checks and plans, and only then loads the model and measures."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mlxglm.chat import ChatTokenizer
from mlxglm.experts.pool import MemoryPool
from mlxglm.loading.build import Loaded, build_model
from mlxglm.loading.sources import Sources
from mlxglm.measure.disk_speed import measure_disk
from mlxglm.measure.evaluation.baseline import Baseline, check_comparable, read_baseline
from mlxglm.measure.evaluation.measure import Measurement, measure
from mlxglm.measure.evaluation.planning import plan_sweeps
from mlxglm.measure.evaluation.report import Against, Report, SmallerBuild, ThresholdRow, keep_report
from mlxglm.measure.evaluation.text import DEFAULT_TOKENS, ScoredText, tokenize
from mlxglm.plan.builds import QUALITY_SOURCE, published_builds
from mlxglm.plan.footprint import Footprint, measure_footprint
from mlxglm.plan.forecast import forecast_speed
from mlxglm.plan.machine import this_machine
from mlxglm.plan.measured import compute_for
from mlxglm.plan.memory import plan_memory
from mlxglm.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_THRESHOLDS = (0.06, 0.08, 0.10, 0.12, 0.14)
SMALLER_SHARE = 0.99  # A build's files hold a little more or less than is published for it.


def evaluate_text(
    location: Path,
    settings: Settings,
    tokenizer: ChatTokenizer,
    content: str,
    tokens: int | None,
    thresholds: Sequence[float] | None,
    against: Path | None,
    titles: tuple[str, str],
    on_progress: Callable[[float], None],
) -> tuple[Report, Baseline]:
    """Returns the figures, which it keeps for `fit`, and the predictions. `titles` name the model and the text."""
    baseline = read_baseline(against) if against else None
    text = tokenize(content, tokenizer, tokens or (len(baseline.text.targets) if baseline else DEFAULT_TOKENS))
    sources, count = Sources(location, settings.mirrors), len(text.targets)
    if against and baseline:
        check_comparable(against, baseline, text, sources.checkpoint.config.vocab)
    evaluation = Evaluation(sources, settings, text, thresholds or DEFAULT_THRESHOLDS)
    if tokens and count < tokens:
        log.warning("The text has only %s tokens.", f"{count:,}")
    if (sweeps := evaluation.sweeps.sweeps) > 1:
        log.info("So many tokens and thresholds take %d sweeps, and each reads the experts again.", sweeps)
    log.info("Loading %s, to score %s tokens.", titles[0], f"{count:,}")
    measured = evaluation.run(evaluation.load(), baseline, on_progress)
    keep_report(location, sources.fingerprint, report := evaluation.report(measured, *titles))
    arrays = np.array(measured.top_ids, np.int32), np.array(measured.top_logprobs)
    return report, Baseline(titles[0], sources.checkpoint.config.vocab, text, *arrays)


class Evaluation:
    def __init__(self, sources: Sources, settings: Settings, text: ScoredText, thresholds: Sequence[float]) -> None:
        """`settings` are those of `serve`, whose cache is replayed. Raises SettingsError if either would not fit."""
        self._sources, self._settings, self._text = sources, settings, text
        self._thresholds, self._sequences = sorted(set(thresholds)), sorted({0.0, *thresholds})
        self._footprint, self._machine = footprint, machine = measure_footprint(sources.checkpoint), this_machine()
        self.slots = plan_memory(footprint, machine, settings).require_fit().expert_slots
        self.sweeps = plan_sweeps(footprint, machine, settings, len(text.targets), len(self._sequences))

    def load(self) -> Loaded:
        self._sources.verify()
        return build_model(self._sources, MemoryPool(self.sweeps.plan))

    def run(self, loaded: Loaded, against: Baseline | None, on_progress: Callable[[float], None]) -> Measurement:
        on_progress(0.0)
        with np.errstate(all="ignore"):  # NaN is reported once, as an error.
            span = self.sweeps.span_tokens
            return measure(loaded, self._text, self._sequences, self.slots, span, against, on_progress)

    def report(self, measured: Measurement, model: str, text: str) -> Report:
        exact, rows = measured.trials[0.0], []
        rates = _drive_rates([self._sources.location, *self._settings.mirrors])
        for threshold in self._thresholds:
            trial = measured.trials[threshold]
            reads = trial.tally.reads / exact.tally.reads if exact.tally.reads else 1.0
            row = ThresholdRow(
                skip_below=threshold,
                reads=reads,
                gate_dropped=trial.tally.gate_dropped / max(1, trial.tally.visits),
                **trial.from_exact.summary(),
                perplexity=trial.perplexity,
                forecast_tokens_per_second=self._forecast(rates, reads),
            )
            rows.append(row)
        return Report(
            model=model,
            text=text,
            tokens=len(self._text.targets),
            perplexity=exact.perplexity,
            expert_slots=self.slots,
            forecast_tokens_per_second=self._forecast(rates, 1.0),
            rows=rows,
            against=_against(measured),
            smaller_build=smaller_build(self._footprint),
        )

    def _forecast(self, rates: list[float], reads: float) -> list[float] | None:
        """The forecast of `fit`, with this share of its time for reading. Compute is not shortened."""
        if not rates:
            return None
        footprint, compute = self._footprint, compute_for(self._footprint, self._machine, self._settings.backend)
        faster = [rate / max(reads, 1e-9) for rate in rates]
        return list(forecast_speed(footprint, self.slots, faster, compute=compute).tokens_per_second)


def smaller_build(footprint: Footprint) -> SmallerBuild | None:
    """The next smaller published build whose quality is published too."""
    for build in reversed(published_builds()):
        if build.quality and build.download_bytes < SMALLER_SHARE * footprint.total_bytes:
            return SmallerBuild(
                name=build.name,
                bytes_share=build.footprint.main.expert_bytes / footprint.main.expert_bytes,
                kl=build.quality.mean_kl,
                top1=build.quality.top_1_percent / 100,
                source=QUALITY_SOURCE,
            )
    return None


def _against(measured: Measurement) -> Against | None:
    if (baseline := measured.baseline) is None:
        return None
    return Against(
        model=baseline.model,
        **measured.from_baseline.summary(),
        top_tokens=baseline.top_ids.shape[1],
        mass_outside=float(np.exp(baseline.logprobs[: len(measured.top_ids), -1]).mean()),
    )


def _drive_rates(folders: Sequence[Path]) -> list[float]:
    try:
        return [measure_disk(folder).bytes_per_second for folder in folders]
    except OSError as error:
        log.warning("Could not measure the disk (%s), so there is no forecast of speed.", error.strerror)
        return []
