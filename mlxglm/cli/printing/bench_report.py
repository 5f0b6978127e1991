"""What `mlxglm bench` prints."""

from typing import Any

from mlxglm.cli.printing import format_speeds
from mlxglm.cli.printing.fit_report import assessment_json
from mlxglm.measure.synthetic import LAYERS, SyntheticResult
from mlxglm.plan.forecast import PROMPT_LENGTHS
from mlxglm.sizes import format_durations


def describe(result: dict[str, Any]) -> str:
    split = ", ".join(f"{name.replace('_', ' ')} {1e3 * s:.1f} ms" for name, s in result["token_seconds"].items())
    threshold = result["skip_below"]
    skipped = f"Skipped       {result['reads_skipped']:.1%} of the reads, below {threshold:g}\n" if threshold else ""
    return (
        f"System        {result['system']}, {result['backend']} back end, {result['expert_slots']:,} expert slots\n"
        f"Disk          {result['disk_gbps']:.2f} GB/s ({result['read_mode']})\n"
        f"Prefill       {result['prefill_tokens_per_second']:.2f} tok/s over {result['prompt_tokens']} tokens\n"
        f"Decode        {result['decode_tokens_per_second']:.2f} tok/s over {result['decode_tokens']} tokens\n"
        f"Hit rate      {result['hit_rate']:.1%}\n"
        f"{skipped}Disk's limit  {result['share_of_disk_limit']:.0%} reached while decoding\n"
        f"A token       {split}\n"
        f"A layer       {1e3 * result['layer_seconds']:.1f} ms a token\n"
        f"Long prompts  {result['product_gflops']:,.0f} GFLOP/s in products, {result['attention_gflops']:,.0f} in "
        "attention. `mlxglm fit` now forecasts from these."
    )


def describe_synthetic(result: SyntheticResult, prompt_tokens: int) -> str:
    build, rates, plan, forecast = result.build, result.rates, result.whole_model.plan, result.whole_model.forecast
    if forecast:
        tokens = PROMPT_LENGTHS[1]
        whole = (
            f"a forecast of {format_speeds(forecast.tokens_per_second)} tok/s with {plan.expert_slots:,} expert slots, "
            f"and {format_durations(forecast.first_token_seconds[tokens])} for a prompt of {tokens:,} tokens"
        )
    else:
        whole = f"does not fit. {plan.problem}"
    return (
        f"{build.name}, on {LAYERS} random layers with experts in {' and '.join(dict.fromkeys(build.types[:2]))}\n"
        f"System        {result.system}\n"
        f"Back end      {result.backend}\n"
        f"Disk          {result.disk.bytes_per_second / 1e9:.2f} GB/s ({result.disk.mode})\n"
        f"A layer       {1e3 * result.layer_seconds:.1f} ms a token with its experts on the disk, and "
        f"{1e3 * result.cached_layer_seconds:.1f} ms with them in memory\n"
        f"Prefill       {1e3 * result.prefill_layer_seconds:,.0f} ms a layer for {prompt_tokens:,} tokens\n"
        f"Long prompts  {rates.products / 1e9:,.0f} GFLOP/s in products, {rates.attention / 1e9:,.0f} in attention\n"
        f"Whole model   {whole}\n"
    )


def synthetic_json(result: SyntheticResult) -> dict[str, Any]:
    same = "system", "backend", "scratch_bytes", "layer_seconds", "cached_layer_seconds", "prefill_layer_seconds"
    return {
        "name": result.build.name,
        **{key: getattr(result, key) for key in same},
        "disk_gbps": result.disk.bytes_per_second / 1e9,
        "read_mode": result.disk.mode,
        "product_gflops": result.rates.products / 1e9,
        "attention_gflops": result.rates.attention / 1e9,
        "whole_model": assessment_json(result.whole_model),
    }
