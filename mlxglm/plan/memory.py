"""The memory plan: a pure function that `fit` prints and every loader obeys. What is left over becomes expert slots."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace

from mlxglm.errors import SettingsError
from mlxglm.plan.footprint import Footprint
from mlxglm.plan.machine import Machine
from mlxglm.settings import Settings
from mlxglm.sizes import GIB, MIB, format_size
from mlxglm.tiles import MAX_LOOKUP_TOKENS, PANEL_WEIGHTS, ROUND_ROWS, SCORE_FLOATS, SPAN_TOKENS, TILE_TOKENS

RUNTIME_RESERVE = 512 * MIB  # Python, MLX, the tokenizer and the tensor index
ALLOCATOR_CACHE = 256 * MIB
DEFAULT_CONTEXTS = (131072, 65536, 32768, 16384, 8192, 4096)
WORKING_TOKENS = 4  # the working slots hold this many tokens' experts of one layer, or at least one token's


@dataclass(frozen=True)
class Plan:
    limit_bytes: int
    items: dict[str, int]
    context_length: int
    batch: int
    sparse_attention: bool
    mtp: bool
    expert_slots: int
    working_slots: int
    mtp_slots: int
    max_context_length: int = 0
    problem: str | None = None  # why it does not fit
    cures: tuple[str, ...] = ()  # each is a set of flags with which it would

    @property
    def planned_bytes(self) -> int:
        return sum(self.items.values())

    @property
    def fits(self) -> bool:
        return self.problem is None

    def require_fit(self) -> "Plan":
        if self.problem:
            cure = f"It fits with {' or with '.join(self.cures)}." if self.cures else "No flags make it fit here."
            raise SettingsError(f"{self.problem} {cure} `mlxglm fit` shows the plan.")
        return self


def plan_memory(footprint: Footprint, machine: Machine, settings: Settings) -> Plan:
    _check(footprint, settings)
    plan = _choose(footprint, machine, settings)
    contexts = range(2, footprint.config.max_positions + 1)
    too_long = bisect_left(
        contexts, True, key=lambda n: not _choose(footprint, machine, replace(settings, context_length=n)).fits
    )
    return replace(
        plan,
        max_context_length=contexts[too_long - 1] if too_long else 0,
        cures=() if plan.fits else _cures(footprint, machine, settings),
    )


def plan_worker(footprint: Footprint, machine: Machine, settings: Settings) -> Plan:
    """The plan for a Mac that only computes experts. It holds a span's activations, and slots."""
    c = footprint.config
    items = {
        "prefill": 4 * c.hidden * (2 * SPAN_TOKENS + 4 * ROUND_ROWS),
        "allocator_cache": ALLOCATOR_CACHE,
        "runtime_reserve": RUNTIME_RESERVE,
    }
    limit = settings.memory_budget or machine.default_budget
    slots, working = _slots(footprint, settings, limit - sum(items.values()), 0)
    items["expert_slab"] = footprint.main.cache_bytes(slots) + working * footprint.main.slot_bytes
    return Plan(limit, items, 0, 0, False, False, slots, working, 0, problem=_problem(machine, settings, items, limit))


def _check(footprint: Footprint, settings: Settings) -> None:
    limit = footprint.config.max_positions
    if (settings.context_length or 0) > limit:
        raise SettingsError(f"--context-length {settings.context_length} is above this model's limit of {limit}.")
    if settings.requires_mtp:
        if footprint.mtp is None:
            raise SettingsError("This checkpoint has no MTP layer. Use --mtp auto, which drafts from the prompt.")
        if footprint.mtp_is_broken:
            raise SettingsError(
                "This checkpoint's MTP layer is the broken int4 one, whose drafts are almost never right. "
                "Use --mtp auto, or get a checkpoint with an int8 MTP layer from `mlxglm download`."
            )


def _choose(footprint: Footprint, machine: Machine, settings: Settings) -> Plan:
    """Settle what was left open: MTP if it fits, and the largest context whose cache takes an eighth of the budget."""
    usable = footprint.mtp is not None and not footprint.mtp_is_broken
    if settings.requires_mtp:
        mtp_choices = [True]
    elif usable and settings.prefers_mtp:
        mtp_choices = [True, False]
    else:
        mtp_choices = [False]
    limit = footprint.config.max_positions
    contexts = [settings.context_length] if settings.context_length else [min(n, limit) for n in DEFAULT_CONTEXTS]
    for mtp in mtp_choices:
        for context in contexts:
            plan = _itemize(footprint, machine, settings, context, mtp=mtp)
            modest = context == contexts[-1] or 8 * (plan.items["kv"] + plan.items["mtp_kv"]) <= plan.limit_bytes
            if plan.fits and modest:
                return plan
    return plan


def _itemize(footprint: Footprint, machine: Machine, settings: Settings, context: int, *, mtp: bool) -> Plan:
    c, main, head = footprint.config, footprint.main, footprint.mtp if mtp else None
    limit = settings.memory_budget or machine.default_budget
    sparse = bool(footprint.indexer_bytes) and settings.attention != "dense" and 0 < c.index_topk < context
    value_bytes = 2 if settings.kv_dtype == "float16" else 4
    kv = context * value_bytes * (c.layers * c.latent_dim + sparse * len(c.indexer_layers) * c.index_dim)
    mtp_kv = context * value_bytes * c.latent_dim * mtp
    span = min(context, SPAN_TOKENS)
    span_state = span * 4 * (c.hidden + sparse * c.index_topk)
    workspace = _workspace(footprint, context, settings.batch)

    # With a disk behind it, memory need not hold a conversation: reading one back takes less time than a token.
    prefix_cache = min(limit // 32, 64 * (kv + mtp_kv))
    if settings.prompt_cache == "memory":
        prefix_cache = max(prefix_cache, (kv + mtp_kv) * 5 // 4 + span_state)

    # Embedding rows are read when needed. MLX's biases are made for each product, so none are resident.
    resident = main.unrouted_bytes - footprint.embedding_bytes + sparse * footprint.indexer_bytes
    items = {
        "resident_weights": resident + (head.unrouted_bytes if head else 0),
        "expert_slab": 0,
        "mtp_expert_slab": c.experts_per_token * head.slot_bytes if head else 0,
        "kv": settings.batch * kv,
        "mtp_kv": settings.batch * mtp_kv,
        "prefill": span_state + (2 + footprint.is_rotated) * span * 4 * c.hidden + workspace,
        "prefix_cache": 0 if settings.prompt_cache in ("off", "unfinished") else prefix_cache,
        "allocator_cache": min(ALLOCATOR_CACHE, workspace),
        "runtime_reserve": RUNTIME_RESERVE,
    }
    # The MTP layer caches as many experts as any other layer.
    layers = len(c.moe_layers)
    mtp_share = -(-head.slot_bytes * settings.macs // layers) if head else 0
    slots, working = _slots(footprint, settings, limit - sum(items.values()), mtp_share)
    mtp_slots = min(slots * settings.macs // layers, head.experts) if head else 0
    items["expert_slab"] = main.cache_bytes(slots) + working * main.slot_bytes
    items["mtp_expert_slab"] += mtp_slots * head.slot_bytes if head else 0
    problem = _problem(machine, settings, items, limit)
    return Plan(limit, items, context, settings.batch, sparse, mtp, slots, working, mtp_slots, problem=problem)


def _workspace(footprint: Footprint, context: int, batch: int) -> int:
    """What a layer holds for a moment, whatever the prompt's length."""
    c = footprint.config
    scores = min(SCORE_FLOATS, TILE_TOKENS * c.heads * context)
    # Two panels of decoded weights are in flight. Stock MLX, the fallback, takes three times their room to decode them.
    panels = 6 * min(PANEL_WEIGHTS, c.hidden * max(c.vocab, c.dense_width)) * footprint.has_blocks
    attention = max(3 * scores, panels) + context * c.latent_dim + 4 * TILE_TOKENS * c.heads * c.latent_dim
    experts = 4 * ROUND_ROWS * c.hidden + panels
    logits = 2 * batch * (MAX_LOOKUP_TOKENS + 1) * c.vocab + panels
    return 4 * max(attention, experts, logits)


def _slots(footprint: Footprint, settings: Settings, spare_bytes: int, mtp_share: int) -> tuple[int, int]:
    """Cache slots and working slots. Each cache slot also brings `mtp_share` bytes of the MTP layer's."""
    c, slot_bytes = footprint.config, footprint.main.slot_bytes

    def cost(slots: int) -> int:
        return footprint.main.cache_bytes(slots) + slots * mtp_share

    share = len(c.moe_layers) * -(-c.experts // settings.macs)
    asked = min(settings.expert_slots or 0, share)
    affordable = (spare_bytes - cost(asked)) // slot_bytes
    working = max(c.experts_per_token, min(WORKING_TOKENS * c.experts_per_token, affordable))
    if settings.expert_slots is not None:
        return asked, working
    return bisect_right(range(1, share + 1), spare_bytes - working * slot_bytes, key=cost), working


def _problem(machine: Machine, settings: Settings, items: dict[str, int], limit: int) -> str | None:
    planned = sum(items.values())
    if limit > machine.ram_bytes:
        return f"The budget of {format_size(limit)} is more than the machine's {format_size(machine.ram_bytes)}."
    if planned <= limit:
        return None
    problem = f"The plan needs {format_size(planned)}, but the limit is {format_size(limit)}."
    if settings.memory_budget is None and planned <= replace(machine, free_bytes=None).default_budget:
        return f"{problem} Other programs hold the rest, so quitting them would help."
    return problem


def _cures(footprint: Footprint, machine: Machine, settings: Settings) -> tuple[str, ...]:
    """Each single change that makes the plan fit, or else all the savings together."""

    def fits(changes: dict[str, object]) -> bool:
        return _choose(footprint, machine, replace(settings, **changes)).fits  # type: ignore[arg-type]

    savings: dict[str, dict[str, object]] = {}
    shorter = [n for n in (*DEFAULT_CONTEXTS, 2048, 1024) if n < (settings.context_length or DEFAULT_CONTEXTS[-1])]
    if shorter:
        context = next((n for n in shorter if fits({"context_length": n})), shorter[-1])
        savings[f"--context-length {context}"] = {"context_length": context}
    if settings.expert_slots:
        savings["no --expert-slots"] = {"expert_slots": None}
    if settings.batch > 1:
        savings["--batch 1"] = {"batch": 1}
    if settings.kv_dtype != "float16":
        savings["--kv-dtype float16"] = {"kv_dtype": "float16"}
    if settings.mtp == "on":
        savings["--mtp off"] = {"mtp": "off", "draft_kind": "auto"}
    cures = [flags for flags, changes in savings.items() if fits(changes)]
    if not cures and savings and fits({key: value for changes in savings.values() for key, value in changes.items()}):
        cures.append(" ".join(savings))
    budgets = range(1, replace(machine, free_bytes=None, working_set_bytes=None).default_budget // GIB + 1)
    if (settings.memory_budget or 0) > machine.ram_bytes and fits({"memory_budget": None}):
        cures.append("no --memory-budget")
    elif budget := next((n for n in budgets if fits({"memory_budget": n * GIB})), None):
        cures.append(f"--memory-budget {budget}GiB")
    return tuple(cures)
