"""The memory plan: a pure function that `fit` prints and every loader obeys.

What the weights and the runtime leave is one pool, and the slab of experts holds whatever nothing else needs now.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from mlxglm.errors import SettingsError
from mlxglm.formats.config import GLM_5_2
from mlxglm.plan.context import check_context, indexer_note, longest_context
from mlxglm.plan.costs import SHORT_TOKENS, Costs, model_costs, worker_costs
from mlxglm.plan.footprint import Footprint
from mlxglm.plan.machine import RUNTIME_RESERVE, Machine
from mlxglm.plan.slots import SlabBlock, cut_into_blocks, divide_slots
from mlxglm.settings import Settings
from mlxglm.sizes import GIB, MIB, format_unequal
from mlxglm.tiles import SPAN_TOKENS

ALLOCATOR_CACHE = 512 * MIB  # holds every size of buffer that a short pass uses
CPU_ALLOCATOR_CACHE = 128 * MIB  # The cpu back end keeps most temporaries in NumPy, and wires nothing.
WRITE_QUEUE = 64 * MIB  # copies of KV rows on their way to the disk
DEFAULT_CONTEXTS = (131072, 65536, 32768, 16384, 8192, 4096)
WORKING_TOKENS = 4  # the working slots hold this many tokens' experts of one layer, or at least one token's
ITEMS = (
    *("resident_weights", "expert_slab", "mtp_expert_slab", "kv", "mtp_kv", "prefill"),
    *("prefix_cache", "allocator_cache", "runtime_reserve"),
)


class Division(NamedTuple):
    """How the budget is divided at one moment."""

    items: dict[str, int]
    expert_slots: int
    working_slots: int

    @property
    def planned_bytes(self) -> int:
        return sum(self.items.values())


@dataclass(frozen=True)
class Plan:
    """Its `items` and slots are those of a short conversation, when the slab is at its largest."""

    footprint: Footprint
    settings: Settings
    limit_bytes: int
    fixed: dict[str, int]  # the items outside the pool
    costs: Costs
    context_length: int  # 0 on a worker
    sparse_attention: bool
    mtp: bool
    max_context_length: int = 0
    problem: str | None = None  # why it does not fit
    cures: tuple[str, ...] = ()  # each is a set of flags with which it would

    @property
    def pool_bytes(self) -> int:
        return self.limit_bytes - sum(self.fixed.values())

    @property
    def span_tokens(self) -> int:
        return min(self.context_length or SPAN_TOKENS, SPAN_TOKENS)

    @cached_property
    def least_blocks(self) -> list[SlabBlock]:
        """The working slots that one token needs. The slab never gives them up."""
        slots = self.footprint.config.experts_per_token
        families = enumerate((self.footprint.main, self.footprint.mtp if self.mtp else None))
        return cut_into_blocks(SlabBlock(f.slot_bytes, slots, bool(is_mtp), True) for is_mtp, f in families if f)

    @property
    def needed_bytes(self) -> int:
        """The least budget: one request filling the whole context, and no expert cached."""
        filling = self._demand(self.context_length, self.span_tokens)
        return sum(self.fixed.values()) + sum(filling.values()) + sum(block.nbytes for block in self.least_blocks)

    @cached_property
    def blocks(self) -> list[SlabBlock]:
        """The slab at its largest. At any time it holds a leading part of these."""
        c, main, head = self.footprint.config, self.footprint.main, self.footprint.mtp if self.mtp else None
        layers, macs = len(c.moe_layers), self.settings.macs
        spare = self.pool_bytes - sum(block.nbytes for block in self.least_blocks)
        spare -= sum(self._demand(min(SHORT_TOKENS, self.context_length), 0).values())
        extra = max(0, min((WORKING_TOKENS - 1) * c.experts_per_token, spare // main.slot_bytes))
        working = SlabBlock(main.slot_bytes, extra, False, True)

        def runs(slots: int) -> list[SlabBlock]:
            """The MTP layer caches as many experts as any other layer."""
            own = [SlabBlock(size, count, False, False) for size, count in divide_slots(main.slot_sizes, slots).items()]
            mtp = [SlabBlock(head.slot_bytes, min(slots * macs // layers, head.experts), True, False)] if head else []
            return own + mtp

        most = layers * -(-c.experts // macs)
        counts = range(1, min(most, most if self.settings.expert_slots is None else self.settings.expert_slots) + 1)
        slots = bisect_right(counts, spare - working.nbytes, key=lambda n: sum(run.nbytes for run in runs(n)))
        return self.least_blocks + cut_into_blocks([working]) + cut_into_blocks(runs(slots))

    @cached_property
    def short(self) -> Division:
        return self.divide(min(SHORT_TOKENS, self.context_length), 0)

    @property
    def full_context(self) -> Division:
        """While one request decodes with the context full."""
        return self.divide(self.context_length, 0)

    @property
    def full_prefill(self) -> Division:
        """While a prompt fills the context, which is when the slab is smallest."""
        return self.divide(self.context_length, self.span_tokens)

    def divide(self, rows: int, pass_tokens: int) -> Division:
        """With one KV cache of `rows`, and a pass of `pass_tokens` running."""
        demand = self._demand(rows, pass_tokens)
        ends, room = list(accumulate(block.nbytes for block in self.blocks)), self.pool_bytes - sum(demand.values())
        blocks = self.blocks[: max(len(self.least_blocks), bisect_right(ends, self.slab_room(room, pass_tokens)))]
        main = [block for block in blocks if not block.is_mtp]
        slab = {
            "expert_slab": sum(block.nbytes for block in main),
            "mtp_expert_slab": sum(block.nbytes for block in blocks if block.is_mtp),
        }
        items = self.fixed | demand | slab
        items["allocator_cache"] = self.cache_limit(room - sum(slab.values()), pass_tokens)
        slots = [sum(block.slots for block in main if block.is_working == working) for working in (False, True)]
        return Division({name: items.get(name, 0) for name in ITEMS}, *slots)

    @cached_property
    def working_bytes(self) -> int:
        return sum(block.nbytes for block in self.blocks if block.is_working)

    def slab_room(self, room: int, pass_tokens: int) -> int:
        """The slab's share of `room`. A long pass's buffers come before cached experts, but after working slots."""
        return min(room, max(self.working_bytes, room - self.costs.cached_bytes(pass_tokens)))

    def cache_limit(self, room: int, pass_tokens: int) -> int:
        """The limit of MLX's buffer cache, when the pool has `room` left."""
        return self.fixed["allocator_cache"] + max(0, min(room, self.costs.cached_bytes(pass_tokens)))

    @property
    def items(self) -> dict[str, int]:
        return self.short.items

    @property
    def expert_slots(self) -> int:
        return self.short.expert_slots

    @property
    def working_slots(self) -> int:
        return self.short.working_slots

    @property
    def planned_bytes(self) -> int:
        return self.short.planned_bytes

    @property
    def context_note(self) -> str:
        return indexer_note(self.footprint, self.settings, self.context_length)

    @property
    def batch(self) -> int:
        return self.settings.batch

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def advice(self) -> str:
        return f"It fits with {' or with '.join(self.cures)}." if self.cures else "No flags make it fit here."

    def require_fit(self) -> "Plan":
        if self.problem:
            raise SettingsError(f"{self.problem} {self.advice} `mlxglm fit` shows the plan.")
        return self

    def _demand(self, rows: int, pass_tokens: int) -> dict[str, int]:
        costs = self.costs
        prefill = costs.pass_bytes(pass_tokens, pass_tokens, rows)
        return {"kv": rows * costs.kv_row, "mtp_kv": rows * costs.mtp_kv_row, "prefill": prefill}


def plan_memory(footprint: Footprint, machine: Machine, settings: Settings) -> Plan:
    _check(footprint, settings)
    plan = _choose(footprint, machine, settings)
    contexts = range(2, longest_context(footprint, settings) + 1)
    too_long = bisect_left(
        contexts, True, key=lambda n: not _choose(footprint, machine, replace(settings, context_length=n)).fits
    )
    return replace(
        plan,
        max_context_length=contexts[too_long - 1] if too_long else 0,
        cures=() if plan.fits else _cures(footprint, machine, settings),
    )


def plan_worker(footprint: Footprint, machine: Machine, settings: Settings) -> Plan:
    """The plan for a Mac that only computes experts. Its pool holds a pass's activations, and slots."""
    fixed = {"allocator_cache": ALLOCATOR_CACHE, "runtime_reserve": RUNTIME_RESERVE}
    limit = settings.memory_budget or machine.default_budget
    return _judged(Plan(footprint, settings, limit, fixed, worker_costs(footprint), 0, False, False), machine)


def _check(footprint: Footprint, settings: Settings) -> None:
    check_context(footprint, settings)
    if settings.requires_mtp:
        if footprint.mtp is None:
            raise SettingsError(
                f"This checkpoint {footprint.gaps.why_no_mtp}. Use --mtp auto, which drafts from the prompt."
            )
        if footprint.mtp_is_broken:
            raise SettingsError(
                "This checkpoint's MTP layer is the broken int4 one, whose drafts are almost never right. "
                "Use --mtp auto, or get a checkpoint with an int8 MTP layer from `mlxglm download`."
            )


def _choose(footprint: Footprint, machine: Machine, settings: Settings) -> Plan:
    """Settles what was left open: MTP if it fits, and then the largest context that does."""
    usable = footprint.mtp is not None and not footprint.mtp_is_broken
    if settings.requires_mtp:
        mtp_choices = [True]
    elif usable and settings.prefers_mtp:
        mtp_choices = [True, False]
    else:
        mtp_choices = [False]
    limit = longest_context(footprint, settings)
    contexts = [settings.context_length] if settings.context_length else [min(n, limit) for n in DEFAULT_CONTEXTS]
    for mtp in mtp_choices:
        for context in contexts:
            if (plan := _plan(footprint, machine, settings, context, mtp=mtp)).fits:
                return plan
    return plan


def _plan(footprint: Footprint, machine: Machine, settings: Settings, context: int, *, mtp: bool) -> Plan:
    c, head = footprint.config, footprint.mtp if mtp else None
    sparse = bool(footprint.indexer_bytes) and settings.attention != "dense" and 0 < c.index_topk < context
    costs = model_costs(footprint, context, 2 if settings.kv_dtype == "float16" else 4, sparse=sparse, mtp=mtp)
    # Embedding rows are read when needed. MLX's biases are made for each product, so none are resident.
    resident = footprint.main.unrouted_bytes - footprint.embedding_bytes + sparse * footprint.indexer_bytes
    cache, reserve = _overheads(footprint, machine, settings)
    fixed = {
        "resident_weights": resident + (head.unrouted_bytes if head else 0),
        "prefix_cache": min(WRITE_QUEUE, costs.kv_bytes(context)) * (settings.prompt_cache in ("disk", "unfinished")),
        "allocator_cache": min(cache, 2 * costs.workspace),
        "runtime_reserve": reserve,
    }
    limit = settings.memory_budget or machine.default_budget
    return _judged(Plan(footprint, settings, limit, fixed, costs, context, sparse, mtp), machine)


def _overheads(footprint: Footprint, machine: Machine, settings: Settings) -> tuple[int, int]:
    """The limit of MLX's buffer cache, and the runtime reserve.

    On the cpu back end half the reserve is for the tokenizer and the tensor index, and shrinks with a smaller model's.
    """
    if settings.backend != "cpu" and (settings.backend != "auto" or machine.working_set_bytes is not None):
        return ALLOCATOR_CACHE, RUNTIME_RESERVE
    c, full = footprint.config, GLM_5_2
    share = max(c.vocab / full.vocab, c.layers * c.experts / (full.layers * full.experts))
    return CPU_ALLOCATOR_CACHE, int(RUNTIME_RESERVE * (1 + min(1, share)) / 2)


def _judged(plan: Plan, machine: Machine) -> Plan:
    """The plan, with the reason if it does not fit."""
    needed, limit, problem = plan.needed_bytes, plan.limit_bytes, None
    if limit > machine.ram_bytes:
        problem = "The budget of {} is more than the machine's {}.".format(*format_unequal(limit, machine.ram_bytes))
    elif needed > limit:
        problem = "The plan needs {}, but the limit is {}.".format(*format_unequal(needed, limit))
        if plan.settings.memory_budget is None and needed <= replace(machine, free_bytes=None).default_budget:
            problem += " Other programs hold the rest, so quitting them would help."
    return replace(plan, problem=problem)


def _cures(footprint: Footprint, machine: Machine, settings: Settings) -> tuple[str, ...]:
    """Each single change that makes the plan fit, or else all the savings together."""

    def fits(changes: dict[str, object]) -> bool:
        return _choose(footprint, machine, replace(settings, **changes)).fits  # type: ignore[arg-type]

    savings: dict[str, dict[str, object]] = {}
    tried = settings.context_length or min(DEFAULT_CONTEXTS[-1], longest_context(footprint, settings))
    shorter = [n for n in (*DEFAULT_CONTEXTS, 2048, 1024) if n < tried]
    if shorter:
        context = next((n for n in shorter if fits({"context_length": n})), shorter[-1])
        savings[f"--context-length {context}"] = {"context_length": context}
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
