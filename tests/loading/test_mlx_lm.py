import subprocess
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

import mlxglm
from mlxglm.errors import CheckpointError, RequestError, SettingsError
from tests.expected import arrays, cases


@pytest.fixture(scope="module")
def loaded():
    return mlxglm.load("demo", kv_dtype="float32", memory_budget="1GiB")


@pytest.mark.parametrize(("name", "stop_id"), [("hello", 2035), ("tool_add", 2037), ("raw_text", 2028)])
def test_generate_stops_on_each_id(loaded, name, stop_id):
    case = cases("mini-g64")[name]
    assert case["stop_id"] == stop_id
    assert mlx_lm.generate(*loaded, prompt=case["prompt"]).strip() == case["output_text"].strip()


def test_the_chat_template_is_ours(loaded):
    _, tokenizer = loaded
    case = cases("mini-g64")["hello"]
    assert tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True) == case["prompt_ids"]
    assert tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True, tokenize=False) == case["prompt"]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "<|user|>"}]).count(2035) == 1


def test_logits_and_a_cache_that_mlx_lm_can_trim(loaded):
    model, expected = loaded[0], arrays("mini-g64")
    ids, cache = mx.array(expected["short_ids"])[None], make_prompt_cache(model)
    np.testing.assert_allclose(model(ids, cache=cache)[0], expected["short_logits"], atol=1e-3)
    assert trim_prompt_cache(cache, 11) == 11
    np.testing.assert_allclose(model(ids[:, 30:], cache=cache)[0], expected["short_logits"][30:], atol=1e-3)


def test_mistakes_are_named(loaded):
    for tokens in (
        mx.array([1]),
        mx.array([[1], [2]]),
        mx.array([[1.5]]),
        mx.array([[9999]]),
        mx.ones((1, 4097), mx.int32),
    ):
        with pytest.raises(RequestError):
            loaded[0](tokens)
    for keywords in ({"memory_budget": "lots"}, {"memory_budget": "1MB"}, {"backend": "cuda"}, {"expert_slots": -1}):
        with pytest.raises(SettingsError):
            mlxglm.load("demo", **keywords)
    with pytest.raises(CheckpointError):
        mlxglm.load("/no/such/folder")


def test_a_model_that_is_let_go_frees_its_threads_and_memory():
    program = (
        "import threading, mlx.core as mx; from tests.expected import feed, model_of\n"
        "model = model_of(mtp='on'); feed(model, [1, 2, 3]); held = mx.get_active_memory()\n"
        "del model; print(threading.active_count(), mx.get_active_memory() < held / 100)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 True\n"
