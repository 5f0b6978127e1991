"""The longest context. Without indexer weights that is `index_topk`, up to which dense attention is exact."""

from mlxglm.errors import SettingsError
from mlxglm.plan.footprint import Footprint
from mlxglm.settings import Settings


def longest_context(footprint: Footprint, settings: Settings) -> int:
    c = footprint.config
    if footprint.indexer_bytes or settings.attention == "dense" or not c.index_topk:
        return c.max_positions
    return min(c.index_topk, c.max_positions)


def indexer_note(footprint: Footprint, settings: Settings, context: int) -> str:
    """A sentence that says so if a missing indexer is what limits this context, and otherwise nothing."""
    limit = longest_context(footprint, settings)
    if context < limit or limit == footprint.config.max_positions:
        return ""
    gaps = footprint.gaps
    cure = "add them with `mlxglm download --indexer MODEL`" if gaps.takes_overlay else "use another build"
    return (
        f" This checkpoint {gaps.why_no_indexer}, so it is exact only up to {limit:,} tokens. For a longer context, "
        f"{cure}, or accept other answers than the model's with --attention "
        'dense (attention="dense" in Python).'
    )


def check_context(footprint: Footprint, settings: Settings) -> None:
    context, limit = settings.context_length or 0, footprint.config.max_positions
    if context > limit:
        raise SettingsError(f"--context-length {context} is above this model's limit of {limit}.")
    if context > longest_context(footprint, settings):
        raise SettingsError(f"--context-length {context} is too long.{indexer_note(footprint, settings, context)}")
