"""Writes <container>.expected.json and <container>.expected.npz next to an int4 container."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from cases import CASES, LONG_TEXT, SHORT_TEXT, Case
from chat_format import Json
from network import Weights
from reference import Reference
from tokenizers import Tokenizer
from torch import Tensor

NEAR_TIE = 1e-4


def margins(logits: Tensor) -> Tensor:
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1]


def rounded(values: Tensor) -> Any:
    """Four significant digits; infinity (nothing was left out) becomes null."""
    if values.ndim:
        return [rounded(value) for value in values]
    return float(f"{values.item():.4g}") if values.isfinite() else None


def continuation(ref: Reference, prompt: list[int], limit: int, stop: bool = True) -> Json:
    """Greedy tokens, and the MTP layer's first draft after each of them."""
    new, logits = ref.greedy(prompt, limit, stop)
    context, first = prompt + new[:-1], len(prompt) - 1
    trace = ref.trace(context)
    assert trace.logits[first:].argmax(-1).tolist() == new, "cached and uncached passes disagree"
    draft_logits = ref.draft_logits(context, trace.hidden)[first:]
    drafts = draft_logits.argmax(-1).tolist()
    with ref.dense():
        dense = ref.greedy(prompt, limit, stop)[0]
    stopped = stop and new[-1] in ref.stop_ids
    return {
        "prompt_ids": prompt,
        "output_ids": new[:-1] if stopped else new,
        "stop_id": new[-1] if stopped else None,
        "margins": rounded(margins(logits)),
        "min_margin": rounded(margins(logits).min()),
        "min_router_gap": rounded(torch.stack(trace.router_gaps).min()),
        "min_index_gap": rounded(torch.stack(trace.index_gaps).min()),
        "dense_first_difference": next((i for i, (a, b) in enumerate(zip(new, dense, strict=False)) if a != b), None),
        "mtp_draft_ids": drafts,
        "mtp_min_margin": rounded(margins(draft_logits).min()),
        "mtp_accepted": sum(a == b for a, b in zip(drafts, new[1:], strict=True)),
    }


def run_case(ref: Reference, tokenizer: Tokenizer, case: Case) -> Json:
    result = continuation(ref, tokenizer.encode(case.prompt).ids, case.max_new_tokens)
    request = {key: value for key, value in asdict(case).items() if key != "raw"}
    text = tokenizer.decode(result["output_ids"], skip_special_tokens=False)
    return request | {"prompt": case.prompt, "output_text": text} | result


def teacher_force(ref: Reference, ids: list[int], full_rows: int) -> tuple[Json, Weights]:
    """A summary and the arrays of one sequence. Whole logit rows are kept at about `full_rows` positions."""
    trace, cut = ref.trace(ids), ref.raw["index_topk"]
    with ref.dense():
        dense = ref.trace(ids).logits
    drafts = ref.draft_logits(ids, trace.hidden)
    spread = torch.linspace(0, len(ids) - 1, min(full_rows, len(ids))).round().long().tolist()
    positions = torch.tensor(sorted({*spread, *(p for p in (cut - 1, cut, cut + 1) if p < len(ids))}))
    top, draft_top, index_gaps = trace.logits.topk(8), drafts.topk(8), torch.stack(trace.index_gaps)
    change = (trace.logits - dense).abs().amax(-1)
    arrays = {
        "ids": torch.tensor(ids),
        "positions": positions,
        "logits": trace.logits[positions],
        "top_ids": top.indices,
        "top_logits": top.values,
        "logsumexp": trace.logits.logsumexp(-1),
        "experts": torch.stack(trace.experts),
        "expert_weights": torch.stack(trace.expert_weights),
        "router_gaps": torch.stack(trace.router_gaps),
        "mtp_top_ids": draft_top.indices,
        "mtp_top_logits": draft_top.values,
    }
    summary: Json = {"length": len(ids), "min_router_gap": rounded(arrays["router_gaps"].min())}
    if len(ids) <= cut:
        arrays |= {"layer_outputs": torch.stack(trace.layer_outputs), "hidden": trace.hidden}
    else:
        arrays |= {"selections": torch.stack(trace.selections), "index_gaps": index_gaps, "dense_change": change}
        summary |= {
            "min_index_gap": rounded(index_gaps.min()),
            "index_exact_ties": int((index_gaps == 0).sum()),
            "index_near_ties": int((index_gaps < NEAR_TIE).sum()),
            "dense_max_change": rounded(change.max()),
            "dense_median_change": rounded(change[cut:].median()),
            "dense_argmax_changes": int((dense.argmax(-1) != top.indices[:, 0]).sum()),
        }
    return summary, arrays


def header(ref: Reference, cases: list[Json]) -> Json:
    drafted, accepted = sum(len(c["mtp_draft_ids"]) for c in cases), sum(c["mtp_accepted"] for c in cases)
    return {
        "made_with": {"transformers": transformers.__version__, "torch": torch.__version__},
        "stop_ids": ref.stop_ids,
        "moe_layers": [i for i, kind in enumerate(ref.raw["mlp_layer_types"]) if kind == "sparse"],
        "indexer_layers": [i for i, kind in enumerate(ref.raw["indexer_types"]) if kind == "full"],
        "mtp": {"drafted": drafted, "accepted": accepted, "acceptance_rate": round(accepted / drafted, 4)},
    }


def write_report(path: Path, report: Json) -> None:
    """JSON with one line per key of each case."""

    def lines(value: Json, indent: str) -> str:
        return ",\n".join(f"{indent}{json.dumps(k)}: {json.dumps(v, ensure_ascii=False)}" for k, v in value.items())

    head = lines({key: value for key, value in report.items() if key != "cases"}, " ")
    cases = ",\n".join(f"  {{\n{lines(case, '   ')}\n  }}" for case in report["cases"])
    path.write_text(f'{{\n{head},\n "cases": [\n{cases}\n ]\n}}\n', encoding="utf-8")


def write_expected(folder: Path, ref: Reference, cases: list[Json], sequences: dict[str, list[int]], rows: int) -> None:
    summaries: Json = {}
    arrays: dict[str, Any] = {}
    for name, ids in sequences.items():
        summaries[name], found = teacher_force(ref, ids, rows)
        arrays |= {f"{name}_{key}": (v if v.is_floating_point() else v.int()).numpy() for key, v in found.items()}
    np.savez_compressed(folder.with_name(f"{folder.name}.expected.npz"), **arrays)
    report = header(ref, cases) | {"teacher_forced": summaries, "cases": cases}
    write_report(folder.with_name(f"{folder.name}.expected.json"), report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("container", type=Path)
    folder = parser.parse_args().container
    torch.set_num_threads(1)  # the last bits depend on the thread count
    ref, tokenizer = Reference(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    cases = [run_case(ref, tokenizer, case) for case in CASES]
    sequences = {"short": tokenizer.encode(SHORT_TEXT).ids, "long": tokenizer.encode(LONG_TEXT).ids}
    write_expected(folder, ref, cases, sequences, rows=48)


if __name__ == "__main__":
    main()
