"""An evaluation's result as plain data, and the copy of the last one that `mlxglm fit` shows."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from mlxglm.errors import CheckpointError
from mlxglm.formats.opening import location_of, open_checkpoint
from mlxglm.plan.measured import keep_for_fit
from mlxglm.system.folders import cache_folder

Speeds = Annotated[list[float], Field(min_length=2, max_length=2)]  # the low and the high end, in tokens a second


class ThresholdRow(BaseModel):
    """One threshold, compared with exact routing on the same build."""

    skip_below: float
    reads: float  # as a share of exact routing's
    gate_dropped: float
    kl: float  # the mean over tokens
    kl_standard_error: float  # as if the tokens were independent
    kl_p99: float
    top1: float  # the share of tokens at which the likeliest token is the same
    perplexity: float
    forecast_tokens_per_second: Speeds | None


class Against(BaseModel):
    """Exact routing, compared with a saved build. Each KL is a lower bound."""

    model: str
    kl: float
    kl_standard_error: float
    kl_p99: float
    top1: float
    top_tokens: int  # saved for each place
    mass_outside: float  # the saved build's mean probability of all others


class SmallerBuild(BaseModel):
    name: str
    bytes_share: float  # of this build's experts
    kl: float
    top1: float
    source: str


class Report(BaseModel):
    model: str
    text: str
    tokens: int
    perplexity: float
    expert_slots: int  # of the cache that was replayed
    forecast_tokens_per_second: Speeds | None  # with exact routing
    rows: list[ThresholdRow]
    against: Against | None = None
    smaller_build: SmallerBuild | None = None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude=None if self.against else {"against"})


class _Kept(BaseModel):
    version: Literal[1]
    checkpoint: str
    report: Report


def keep_report(location: Path, fingerprint: str, report: Report) -> None:
    kept = _Kept(version=1, checkpoint=fingerprint, report=report)
    keep_for_fit(_path_for(location), kept.model_dump())


def last_report(location: Path) -> Report | None:
    """The kept report, or None if there is none or the checkpoint at `location` has changed since."""
    with suppress(OSError, ValidationError, CheckpointError):
        kept = _Kept.model_validate_json(_path_for(location).read_bytes())
        if kept.checkpoint == open_checkpoint(location_of(location)).identity(on_any_disk=True):
            return kept.report
    return None


def _path_for(location: Path) -> Path:
    name = hashlib.sha256(bytes(location_of(location).resolve())).hexdigest()[:16]
    return cache_folder() / f"eval-{name}.json"
