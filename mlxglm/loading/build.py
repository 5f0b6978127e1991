"""Checkpoint and settings in, running model out."""

import logging
import weakref
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlxglm.experts.cluster import Cluster, owner_of, serve_experts
from mlxglm.experts.drives import open_drives
from mlxglm.experts.link import Link
from mlxglm.experts.reader import Reader
from mlxglm.experts.store import ExpertStore
from mlxglm.formats.checkpoint import Checkpoint
from mlxglm.formats.opening import open_checkpoint
from mlxglm.loading.process import apply_limits
from mlxglm.loading.resident import ResidentWeights
from mlxglm.model.glm import Glm
from mlxglm.model.mtp import MtpHead
from mlxglm.ops.backends import choose_ops
from mlxglm.ops.protocol import Ops
from mlxglm.plan.footprint import measure_footprint
from mlxglm.plan.machine import this_machine
from mlxglm.plan.memory import Plan, plan_memory, plan_worker
from mlxglm.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    model: Glm
    plan: Plan
    checkpoint: Checkpoint
    reader: Reader
    cluster: Cluster | None


def load_model(location: Path, settings: Settings, ops: Ops | None = None) -> Loaded:
    """Everything is checked and planned before anything is allocated. Use the model on the thread that loads it."""
    checkpoint, machine = open_checkpoint(location), this_machine()
    c = checkpoint.config
    plan = plan_memory(measure_footprint(checkpoint), machine, settings).require_fit()
    if settings.prefers_mtp and not plan.mtp:
        log.warning("Going without MTP: %s.", _why_no_mtp(checkpoint))
    drives = open_drives(checkpoint, settings.mirrors)
    link = Link(checkpoint.identity(on_any_disk=True)) if settings.macs > 1 else None
    ops = ops or choose_ops(settings.backend, checkpoint.kinds)
    apply_limits(plan, machine)

    reader = Reader(drives)
    weights = ResidentWeights(checkpoint, reader)
    weakref.finalize(weights, reader.close).atexit = False
    store = _main_store(checkpoint, reader, ops, plan, link)
    cluster = Cluster(link, store) if link else None
    mtp = None
    if plan.mtp:
        layouts = {c.layers: checkpoint.expert_layouts[c.layers]}
        mtp = MtpHead(c, ops, weights, ExpertStore(c, layouts, reader, ops, plan.mtp_slots, c.experts_per_token))
    model = Glm(
        c,
        ops,
        weights,
        cluster or store,
        mtp,
        context_length=plan.context_length,
        kv_dtype=getattr(mx, settings.kv_dtype),
        sparse_attention=plan.sparse_attention,
        lacks_indexer=not checkpoint.has_indexer and settings.attention != "dense" and c.index_topk > 0,
    )
    if cluster:
        cluster.start()
    return Loaded(model, plan, checkpoint, reader, cluster)


def run_worker(location: Path, settings: Settings) -> None:
    """Compute this Mac's share of the experts until rank 0 stops."""
    checkpoint, machine = open_checkpoint(location), this_machine()
    plan = plan_worker(measure_footprint(checkpoint), machine, settings).require_fit()
    drives = open_drives(checkpoint, settings.mirrors)
    link = Link(checkpoint.identity(on_any_disk=True))
    ops = choose_ops(settings.backend, checkpoint.kinds)
    apply_limits(plan, machine)
    store = _main_store(checkpoint, Reader(drives), ops, plan, link)
    log.info("Rank %d of %d caches up to %d experts.", link.rank, link.size, plan.expert_slots)
    serve_experts(link, store)


def _main_store(checkpoint: Checkpoint, reader: Reader, ops: Ops, plan: Plan, link: Link | None) -> ExpertStore:
    def owns(layer: int, expert: int) -> bool:
        return link is None or owner_of(layer, expert, link.size) == link.rank

    layouts = {layer: checkpoint.expert_layouts[layer] for layer in checkpoint.config.moe_layers}
    return ExpertStore(checkpoint.config, layouts, reader, ops, plan.expert_slots, plan.working_slots, owns)


def _why_no_mtp(checkpoint: Checkpoint) -> str:
    if not checkpoint.has_mtp:
        return "this checkpoint has no MTP layer"
    return "this checkpoint's MTP layer is the broken int4 one" if checkpoint.mtp_is_broken else "it does not fit"
