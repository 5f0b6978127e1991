"""The request fields of other servers: each is honoured, refused by name, logged or harmless."""

import json
import logging
import re
from dataclasses import replace

import pytest

from mlxglm.api import hints
from mlxglm.api.field_table import ROWS, SPELLINGS, TABLE
from mlxglm.api.paths import APIS
from mlxglm.api.prepare import build_requests
from mlxglm.engine.request import Sampling
from mlxglm.errors import RequestError
from mlxglm.server.options import ServerOptions
from tests.paths import ROOT
from tests.server.harness import BODIES, CHAT, COMPLETIONS, MESSAGES, RESPONSES

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
CHATS = CHAT, MESSAGES, RESPONSES
every_api = pytest.mark.parametrize("path", BODIES)

# For each field that is honoured, a value that asks for something.
ASKING = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty"], 0.5),
    **dict.fromkeys(["top_k", "seed", "repeat_last_n", "n_predict", "thinking_budget"], 7),
    **{f"{name}_context_size": 7 for name in ("repetition", "presence", "frequency")},
    **dict.fromkeys(["stop", "stop_sequences", "guided_choice"], ("a",)),
    **dict.fromkeys(["stream", "ignore_eos", "add_special_tokens", "structured_outputs.json_object"], True),
    **dict.fromkeys(["enable_thinking", "chat_template_kwargs.thinking", "thinking.clear_thinking"], True),
    **dict.fromkeys(["include_reasoning", "add_generation_prompt", "parallel_tool_calls"], False),
    **dict.fromkeys(["reasoning_effort", "chat_template_kwargs.reasoning_effort", "output_config.effort"], "high"),
    **dict.fromkeys(["response_format", "text.format", "output_format"], FORMAT),
    **{"logit_bias": {"1": 2}, "stop_token_ids": [1], "json_schema": SCHEMA, "guided_regex": "a+"},
    **{"thinking.type": "enabled", "reasoning.context": "all_turns", "reasoning.exclude": True},
}


def nested(name, value):
    outer, _, inner = name.partition(".")
    return {outer: {inner: value} if inner else value}


def read(path, **fields):
    """What the server and `batch` both make of a body."""
    asked = APIS[path](json.loads(json.dumps(BODIES[path] | fields)), "demo").request
    return replace(asked, reply_id="", field_names={})


@pytest.fixture
def prepare(tokenizer):
    def prepared(path, defaults=None, flags=None, **fields):
        options = ServerOptions("demo", **flags or {})
        return build_requests(read(path, **fields), tokenizer, options, defaults or Sampling(), 4096, "")[0]

    return prepared


def test_the_manual_has_the_same_table():
    page = (ROOT / "docs" / "server.md").read_text().partition("### Every field")[2].partition("\n#")[0]
    shown = re.findall(r"^\| (\w+)[^|]* \| `([^|]+)` \|([^|]*)\|$", page, re.MULTILINE)
    assert [(kind.lower(), fields.split(), words.strip()) for kind, fields, words in shown] == [
        (row.treatment, row.fields.replace("|", "/").split(), row.neutral.words) for row in TABLE
    ]
    names = [name for row in TABLE for name in row.fields.replace("|", " ").split()]
    assert len(names) == len(set(names))


@every_api
def test_every_spelling_of_an_honoured_field_does_the_same(path):
    kinds = ("honoured", "chat") if path in CHATS else ("honoured",)
    for name in (name for name, row in ROWS.items() if row.treatment in kinds):
        (known,) = ASKING.keys() & SPELLINGS[name]
        assert read(path, **nested(name, ASKING[known])) == read(path, **nested(known, ASKING[known])) != read(path)


@every_api
def test_a_refused_field_is_named_and_a_harmless_one_changes_nothing(path):
    for name, row in ROWS.items():
        if row.treatment == "refused":
            with pytest.raises(RequestError, match=f"^{name} is not supported") as refusal:
                read(path, **nested(name, 2))
            assert (refusal.value.param, refusal.value.code) == (name, "unsupported_parameter")
        elif row.treatment == "harmless":
            assert read(path, **nested(name, {"a": 2})) == read(path)


@every_api
def test_the_defaults_that_clients_send_ask_for_nothing(path):
    neutral = {"dry_multiplier": 0, "dry_base": 1.75, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "top_a": 0}
    neutral |= {"top_n_sigma": -1, "xtc_probability": 0.0, "grammar": "", "lora": [], "n_predict": -1, "n": 1}
    neutral |= {"min_keep": 0, "n_probs": 0, "logit_bias": [], "thinking_budget_tokens": -1, "tool_choice": None}
    samplers = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    assert read(path, **neutral, samplers=samplers) == read(path, samplers="edskypmxt") == read(path)


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (MESSAGES, {"n": 2}, "n"),
        (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (COMPLETIONS, {"tools": [{}]}, "tools"),
        (CHAT, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (CHAT, {"samplers": ["temperature"]}, "samplers"),
        (CHAT, {"n_predict": "5"}, "n_predict"),
        (CHAT, {"repeat_penalty": -1}, "repeat_penalty"),
        (CHAT, {"reasoning": {"max_tokens": -2}}, "reasoning.max_tokens"),
        (CHAT, {"reasoning": "on"}, "reasoning"),
        (CHAT, {"logit_bias": [["Hi", 1]]}, "logit_bias"),
        (CHAT, {"guided_json": "{"}, "guided_json"),
        (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (CHAT, {"json_schema": SCHEMA, "guided_choice": ["a"]}, "json_schema"),
    ],
)
def test_a_refusal_names_the_spelling_that_was_sent(client, engine, path, fields, name):
    answer = client.ask(path, **fields)
    assert (answer.status, engine.jobs) == (400, [])
    assert answer.json["error"]["message"].startswith(name)


def test_what_is_passed_over_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(hints, "_unknown_names", set())
    caplog.set_level(logging.INFO, hints.logger.name)
    hints.skip.cache_clear()
    for _ in range(2):
        read(COMPLETIONS, enable_thinking=True, plugins=[{}], smoothing_factor=1, cache_prompt=True, store=False)
    named = [re.search(r"the field (\w+)", message)[1] for message in caplog.messages]
    assert sorted(named) == ["enable_thinking", "plugins", "smoothing_factor"]


@every_api
def test_another_apis_field_adds_to_an_apis_own(path):
    assert read(path, stop="a", stop_sequences=["b"]).stop == ["a", "b"]
    for other in ({"type": "text"}, {"type": "json_object"}):
        assert read(path, response_format=other, text={"format": FORMAT}).schema == SCHEMA
        assert read(path, response_format=FORMAT, output_format=other).schema == SCHEMA
    assert read(path, response_format=FORMAT | {"type": "json_object"}).schema == SCHEMA
    assert read(path, guided_json=json.dumps(SCHEMA)).schema == SCHEMA
    assert read(path, logit_bias=[[1, 2.5], [3, False]]).sampling["logit_bias"] == {1: 2.5, 3: -100}


@every_api
@pytest.mark.parametrize("seed", [-1, 0xFFFFFFFF])
def test_a_seed_may_ask_for_a_random_one(prepare, path, seed):
    assert prepare(path, flags={"sampling": {"seed": 5}}, seed=seed).sampling.seed is None
    assert prepare(path, flags={"sampling": {"seed": seed}}).sampling.seed is None
    assert prepare(path, flags={"sampling": {"seed": seed}}, seed=0).sampling.seed == 0


def test_a_request_beats_a_flag_which_beats_the_checkpoint(prepare):
    own, flags = Sampling(repetition_penalty=6), {"sampling": {"repetition_penalty": 2}, "thinking_budget": 9}
    requests = [
        prepare(CHAT, own),
        prepare(CHAT, own, flags),
        prepare(CHAT, own, flags, repetition_penalty=0, thinking_budget=0),  # mlx-lm's 0 is no penalty.
    ]
    got = [(each.sampling.repetition_penalty, each.grammar.reasoning_budget, each.reply.thinking) for each in requests]
    assert got == [(6, None, False), (2, 9, False), (1, 0, False)]


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({}, (9, None, None)),
        ({"repeat_last_n": 0}, (0, 0, 0)),
        ({"repeat_last_n": -1}, (None, None, None)),
        ({"repetition_context_size": 0}, (None, None, None)),
        ({"repeat_last_n": 64, "presence_context_size": 20}, (64, 20, 64)),
    ],
)
def test_a_window_means_what_it_does_where_it_comes_from(prepare, fields, windows):
    got = prepare(CHAT, Sampling(repetition_context_size=9), **fields).sampling
    assert (got.repetition_context_size, got.presence_context_size, got.frequency_context_size) == windows


def test_the_model_follows_a_penalty_and_its_window(demo):
    def count(**fields):
        answer = demo.ask(CHAT, messages=[{"role": "user", "content": "Count to 4."}], max_tokens=8, **fields)
        return answer.json["choices"][0]["message"]["content"]

    assert count(repeat_penalty=8, repetition_context_size=1) == count() != count(repeat_penalty=8)


def test_a_budget_closes_the_reasoning_and_the_answer_follows(demo, tokenizer):
    question = "What is 17 + 8?"
    chat = demo.ask(CHAT, messages=[{"role": "user", "content": question}], thinking_budget=3, max_tokens=7)
    message = chat.json["choices"][0]["message"]
    assert len(tokenizer.encode(message["reasoning_content"])) == 3 and message["content"]
    prompt = f"[gMASK]<sop><|user|>{question}<|assistant|><think>"
    raw = demo.ask(COMPLETIONS, prompt=prompt, thinking_budget=3, max_tokens=4, logprobs=0)
    assert raw.json["choices"][0]["logprobs"]["tokens"].index("</think>") == 3


def test_the_model_follows_a_choice_and_a_pattern(demo):
    choices = ["a.b (c)", "茶|\\"]
    assert demo.ask(COMPLETIONS, guided_choice=choices).json["choices"][0]["text"] in choices
    assert re.fullmatch("[0-9]{3}", demo.ask(MESSAGES, guided_regex="[0-9]{3}").json["content"][0]["text"])


@pytest.mark.parametrize("path", CHATS)
@pytest.mark.parametrize("stream", [False, True])
def test_excluded_reasoning_is_counted_and_not_shown(client, engine, path, stream):
    engine.output = "Z Z Z</think>Hi."
    shown, hidden = (client.ask(path, stream=stream, reasoning={"enabled": True, "exclude": x}) for x in (False, True))
    assert engine.jobs[1].prompt.endswith("<think>")
    assert "Z" in shown.text and "Z" not in hidden.text and "hide_reasoning" not in hidden.text
    assert re.findall(r'_tokens": \d+', hidden.text) == re.findall(r'_tokens": \d+', shown.text)
