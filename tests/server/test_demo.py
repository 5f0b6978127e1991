"""The official SDKs against the real engine and the tiny test model."""

import json
import math

import jsonschema
import openai
import pytest

from tests.chat.cases import cases, tool, user
from tests.server.harness import ADD_FOR, CHAT, COMPLETIONS, MESSAGES, RESPONSES

QUESTION, ANSWER, THOUGHT = "What is 17 + 8?", "The sum is 25.", "I need the add tool."
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 120}, {"enum": ["猫", "<sop>", None]}]},
        "b": {"type": "string", "maxLength": 3},
    },
    "required": ["a", "b"],
    "additionalProperties": False,
}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "pair", "schema": SCHEMA}}

every_way = pytest.mark.parametrize(("stream", "thinking"), [(s, t) for s in (False, True) for t in (False, True)])


@cases("requests")
def test_request_cases(demo, case):
    answer = demo.send("POST", case["path"], case["body"])
    if case["expect"] != "ok":
        assert answer.status == case["expect"]
        assert set(answer.json["error"]) == {"message", "type", "param", "code"}
    elif case["body"].get("stream"):
        *chunks, done = answer.events
        assert (answer.status, done) == (200, "[DONE]")
        assert sum(bool(choice["finish_reason"]) for chunk in chunks for choice in chunk["choices"]) == 1
    else:
        shape = openai.types.Completion if case["path"] == COMPLETIONS else openai.types.chat.ChatCompletion
        assert shape.model_validate(answer.json).usage.completion_tokens <= 8


@every_way
def test_a_chat_completions_tool_loop(demo, stream, thinking):
    api, messages = demo.openai().chat.completions, [user(QUESTION)]

    def turn():
        fields = {"model": "any", "messages": messages, "reasoning_effort": "max" if thinking else "none"}
        if not stream:
            return api.create(**fields, tools=[ADD_FOR[CHAT]])
        with api.stream(**fields, tools=[ADD_FOR[CHAT]], stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    (choice,) = turn().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "add")
    assert json.loads(call.function.arguments) == {"a": 17, "b": 8}
    assert getattr(choice.message, "reasoning_content", None) == (THOUGHT if thinking else None)
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "25"}]
    final = turn()
    assert (final.choices[0].message.content, final.choices[0].finish_reason) == (ANSWER, "stop")
    assert 0 < final.usage.prompt_tokens_details.cached_tokens < final.usage.prompt_tokens


@every_way
def test_a_messages_tool_loop(demo, stream, thinking):
    api, messages = demo.anthropic().messages, [user(QUESTION)]
    mode = {"type": "enabled", "budget_tokens": 1024} if thinking else {"type": "disabled"}
    fields = {"model": "any", "messages": messages, "tools": [ADD_FOR[MESSAGES]], "thinking": mode}

    def turn():
        if not stream:
            return api.create(**fields, max_tokens=2048)
        with api.stream(**fields, max_tokens=2048) as events:
            return events.get_final_message()

    first = turn()
    *thoughts, call = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "add", {"a": 17, "b": 8})
    assert [block.thinking for block in thoughts] == [THOUGHT] * thinking
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "25"}
    messages += [{"role": "assistant", "content": first.content}, user([result])]
    final = turn()
    assert (final.content[-1].text, final.stop_reason) == (ANSWER, "end_turn")
    assert final.usage.cache_read_input_tokens > 0
    assert final.usage.input_tokens + final.usage.cache_read_input_tokens == api.count_tokens(**fields).input_tokens


@every_way
def test_a_responses_tool_loop(demo, stream, thinking):
    api, items = demo.openai().responses, [user(QUESTION)]
    reasoning = {"effort": "xhigh" if thinking else "none"}
    fields = {"model": "any", "input": items, "tools": [ADD_FOR[RESPONSES]], "reasoning": reasoning, "store": False}

    def turn():
        if not stream:
            return api.create(**fields)
        with api.stream(**fields) as events:
            return events.get_final_response()

    first = turn()
    *thoughts, call = first.output
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 17, "b": 8})
    assert [item.content[0].text for item in thoughts] == [THOUGHT] * thinking
    assert (first.usage.output_tokens_details.reasoning_tokens > 0) == thinking
    items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "25"}]
    final = turn()
    assert (final.output_text, final.status) == (ANSWER, "completed")
    assert final.usage.input_tokens_details.cached_tokens > 0


def test_100_hot_samples_fit_their_schema(demo):
    replies = []
    for seed in range(0, 100, 10):
        # Every other batch reasons first; the bias keeps hot reasoning from running past the limit.
        thinking = {"enable_thinking": seed % 20 == 0, "logit_bias": {"2039": 12}}
        answer = demo.ask(CHAT, response_format=JSON_FORMAT, temperature=1.5, top_p=1, seed=seed, n=10, **thinking)
        replies += [choice["message"] for choice in answer.json["choices"]]
    for reply in replies:
        jsonschema.validate(json.loads(reply["content"]), SCHEMA)
    assert len(replies) == 100
    assert len({reply["content"] for reply in replies}) > 50
    assert sum("reasoning_content" in reply for reply in replies) > 25


def test_every_api_enforces_a_schema(demo):
    form = {"type": "json_schema", "schema": SCHEMA}
    texts = [
        demo.ask(COMPLETIONS, response_format=JSON_FORMAT).json["choices"][0]["text"],
        demo.ask(MESSAGES, output_config={"format": form}).json["content"][0]["text"],
        demo.ask(RESPONSES, text={"format": form}).json["output"][0]["content"][0]["text"],
    ]
    assert [set(json.loads(text)) for text in texts] == [set(SCHEMA["required"])] * 3
    free = demo.ask(CHAT, response_format={"type": "json_object"}, max_tokens=2).json
    assert free["choices"][0]["message"]["content"].startswith("{")


def test_a_schema_still_lets_the_model_call_a_tool(demo):
    answer = demo.ask(CHAT, messages=[user(QUESTION)], tools=[ADD_FOR[CHAT]], response_format=JSON_FORMAT)
    assert answer.json["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_a_call_can_be_forced(demo, choice, thinking):
    tools = [ADD_FOR[CHAT], tool("get_weather", city={"type": "string"}, days={"type": "integer"})]
    answer = demo.ask(CHAT, messages=[user(QUESTION)], tools=tools, tool_choice=choice, enable_thinking=thinking)
    message = answer.json["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["name"] == ("add" if choice == "required" else "get_weather")
    assert ("reasoning_content" in message) == thinking


def test_a_thinking_budget_closes_the_reasoning(demo, tokenizer):
    thought, text = demo.ask(MESSAGES, thinking={"type": "enabled", "budget_tokens": 2}).json["content"]
    assert thought["thinking"] == tokenizer.decode(tokenizer.encode("The user greets me.")[:2])
    assert text["type"] == "text"


def test_stop_strings_stop_ids_and_limits(demo, tokenizer):
    def counted(**fields):
        answer = demo.ask(CHAT, messages=[user("Count to 9.")], **fields).json
        (choice,) = answer["choices"]
        return choice["message"]["content"], choice["finish_reason"], answer["usage"]["completion_tokens"]

    text, _, tokens = counted()
    before_five = text[: text.index("5")]
    assert counted(stop="5")[:2] == (before_five, "stop")
    assert counted(stop="5")[2] < tokens
    assert counted(stop_token_ids=[tokenizer.encode(text)[2]])[1:] == ("stop", 2)
    assert counted(max_tokens=99, max_completion_tokens=3)[1:] == ("length", 3)
    assert counted(ignore_eos=True, max_tokens=tokens + 5)[1:] == ("length", tokens + 5)


def test_a_seed_repeats_and_choices_differ(demo):
    def sample():
        answer = demo.ask(COMPLETIONS, prompt="The", temperature=2, top_p=1, seed=-7, n=3, max_tokens=12)
        return [choice["text"] for choice in answer.json["choices"]]

    texts = sample()
    assert texts == sample()
    assert len(set(texts)) == 3


def test_logprobs_spell_the_reply(demo):
    api = demo.openai()
    question = [user("How do you say tea in Chinese?")]
    (choice,) = api.chat.completions.create(model="", messages=question, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert entry.logprob == entry.top_logprobs[0].logprob
        assert sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1 + 1e-6

    answer = demo.ask(COMPLETIONS, prompt="Once upon a", logprobs=0, max_tokens=5)
    (choice,) = openai.types.Completion.model_validate(answer.json).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset[-1] == len(choice.text) - len(choice.logprobs.tokens[-1])


@pytest.mark.parametrize("words", [3000, 3_000_000])
def test_a_prompt_past_the_context_is_refused_before_streaming(demo, words):
    answer = demo.ask(CHAT, messages=[user("a " * words)], stream=True)
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    assert demo.ask(MESSAGES, messages=[user("a " * words)]).json["error"]["message"].startswith("prompt is too long")


def test_the_server_describes_itself(demo):
    demo.ask(CHAT)
    (model,) = demo.openai().models.list()
    assert (model.id, model.context_length) == ("demo", 2048)
    assert demo.anthropic().models.retrieve("owner/name").id == "demo"
    assert demo.get("/health").json == {"status": "ok"}
    stats = demo.get("/stats").json
    assert sum(stats["plan"]["items"].values()) == stats["plan"]["planned_bytes"]
    assert stats["totals"]["generated_tokens"] > 0
    assert f"mlxglm_generated_tokens_total {float(stats['totals']['generated_tokens'])}" in demo.get("/metrics").text
