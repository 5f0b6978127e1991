"""Checkpoint and settings in, running model out."""

import logging
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxglm.experts.cluster import Cluster, owner_of, serve_experts
from mlxglm.experts.link import Link
from mlxglm.experts.pool import MemoryPool
from mlxglm.experts.reader import Reader
from mlxglm.experts.store import ExpertStore
from mlxglm.formats.checkpoint import Checkpoint
from mlxglm.loading.process import apply_limits
from mlxglm.loading.sources import Sources
from mlxglm.model.glm import Glm
from mlxglm.model.mtp import MtpHead
from mlxglm.model.weights import Weights
from mlxglm.ops.backends import choose_ops
from mlxglm.ops.protocol import Ops
from mlxglm.ops.warm import Warmer
from mlxglm.plan.footprint import measure_footprint
from mlxglm.plan.machine import this_machine
from mlxglm.plan.memory import Plan, plan_memory, plan_worker
from mlxglm.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    model: Glm
    plan: Plan
    sources: Sources
    reader: Reader
    stores: list[ExpertStore]
    cluster: Cluster | None
    peer_identities: list[str]  # of the other Macs' files, where they are not known to equal ours

    @property
    def numerics(self) -> dict[str, Any]:
        """The settings that change what it computes. Cached rows are used only where all of them are the same."""
        backend = self.model.ops.name
        numerics: dict[str, Any] = {
            "backend": backend,
            "kv_dtype": self.plan.settings.kv_dtype,
            "attention": "sparse" if self.plan.sparse_attention else "dense",
        }
        if backend != "cpu":
            numerics["tf32"] = bool(mx.config.get("MLX_ENABLE_TF32", 1))  # as MLX's own `enable_tf32` reads it
        return numerics


def load_model(
    location: Path | Sources,
    settings: Settings,
    ops: Ops | None = None,
    on_plan: Callable[[Sources, Plan], None] | None = None,
) -> Loaded:
    """Everything is checked and planned before anything is allocated. Use the model on the thread that loads it."""
    sources = location if isinstance(location, Sources) else Sources(location, settings.mirrors)
    plan = plan_memory(measure_footprint(sources.checkpoint), this_machine(), settings).require_fit()
    if settings.prefers_mtp and not plan.mtp:
        log.warning("Going without MTP: %s.", _why_no_mtp(sources.checkpoint))
    if plan.context_note:
        log.info("The context is %s tokens.%s", f"{plan.context_length:,}", plan.context_note)
    link = Link(sources.fingerprint) if settings.macs > 1 else None
    with link.while_others_wait() if link else nullcontext():
        sources.verify()
    if on_plan:
        on_plan(sources, plan)
    return build_model(sources, MemoryPool(plan), ops, link)


def build_model(sources: Sources, pool: MemoryPool, ops: Ops | None = None, link: Link | None = None) -> Loaded:
    """Loads verified sources under the pool's plan."""
    checkpoint, c, plan = sources.checkpoint, sources.checkpoint.config, pool.plan
    peers = sorted(set(link.gather(sources.identity)) - {sources.identity}) if link else []
    ops = ops or choose_ops(plan.settings.backend, checkpoint.kinds)
    apply_limits(plan, this_machine())
    pool.limit_cache()

    reader = sources.start_reader()
    weights = Weights(checkpoint, reader)
    weakref.finalize(weights, reader.close).atexit = False
    stores = [_main_store(checkpoint, reader, ops, link)]
    cluster = Cluster(link, stores[0], pool) if link else None
    mtp = None
    if plan.mtp:
        layouts = {c.layers: checkpoint.expert_layouts[c.layers]}
        stores.append(ExpertStore(c, layouts, reader, ops))
        mtp = MtpHead(c, ops, weights, stores[1], pool, dense=plan.settings.attention == "dense")
    model = Glm(ops, weights, cluster or stores[0], pool, mtp)
    pool.fill(stores)  # Last, since MLX wires buffers in the order of their allocation, and the weights are hotter.
    if cluster:
        cluster.start()
    return Loaded(model, plan, sources, reader, stores, cluster, peers)


def run_worker(location: Path, settings: Settings) -> None:
    """Compute this Mac's share of the experts until rank 0 stops."""
    sources, machine = Sources(location, settings.mirrors), this_machine()
    checkpoint = sources.checkpoint
    plan = plan_worker(measure_footprint(checkpoint), machine, settings).require_fit()
    link = Link(sources.fingerprint)
    with link.while_others_wait():
        sources.verify()
    link.gather(sources.identity)
    ops = choose_ops(settings.backend, checkpoint.kinds)
    apply_limits(plan, machine)
    store, pool = _main_store(checkpoint, sources.start_reader(), ops, link), MemoryPool(plan)
    pool.fill([store])
    log.info("Rank %d of %d caches up to %d experts.", link.rank, link.size, plan.expert_slots)
    serve_experts(link, store, pool, sources.check_reads, Warmer(enabled=settings.keep_warm))


def _main_store(checkpoint: Checkpoint, reader: Reader, ops: Ops, link: Link | None) -> ExpertStore:
    def owns(layer: int, expert: int) -> bool:
        return link is None or owner_of(layer, expert, link.size) == link.rank

    layouts = {layer: checkpoint.expert_layouts[layer] for layer in checkpoint.config.moe_layers}
    return ExpertStore(checkpoint.config, layouts, reader, ops, owns)


def _why_no_mtp(checkpoint: Checkpoint) -> str:
    if not checkpoint.has_mtp:
        return f"this checkpoint {checkpoint.gaps.why_no_mtp}"
    return "this checkpoint's MTP layer is the broken int4 one" if checkpoint.mtp_is_broken else "it does not fit"
