"""How a model's output goes on the wire."""

import json

import anthropic
import openai
import pytest
from pydantic import TypeAdapter

from tests.server.harness import ADD_FOR, CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES


def call(a):
    return f"<tool_call>add<arg_key>a</arg_key><arg_value>{a}</arg_value></tool_call>"


OUTPUT = f"Hm 🙂</think>Wait. {call(1)}{call(2)}Done."


def test_a_chat_stream_has_its_parts_in_order(client, engine, tokenizer):
    engine.output = OUTPUT
    fields = {"tools": [ADD_FOR[CHAT]], "enable_thinking": True, "stream_options": {"include_usage": True}}
    whole = client.ask(CHAT, **fields).json
    *chunks, done = client.ask(CHAT, stream=True, **fields).events
    first, *middle, last, usage = map(openai.types.chat.ChatCompletionChunk.model_validate, chunks)

    assert first.choices[0].delta.role == "assistant"
    assert (chunks[-2]["choices"][0]["delta"], last.choices[0].finish_reason) == ({}, "tool_calls")
    assert (usage.choices, chunks[-1]["usage"], done) == ([], whole["usage"], "[DONE]")
    assert usage.usage.completion_tokens == len(tokenizer.encode(OUTPUT))
    assert not any(chunk.choices[0].finish_reason for chunk in middle)

    deltas, message = [chunk.choices[0].delta for chunk in middle], whole["choices"][0]["message"]
    assert "".join(getattr(d, "reasoning_content", "") for d in deltas) == message["reasoning_content"] == "Hm 🙂"
    assert "".join(d.content or "" for d in deltas) == message["content"] == "Wait. Done."
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [(c.index, c.function.arguments) for c in calls] == [(0, '{"a": 1}'), (1, '{"a": 2}')]
    assert calls[0].id != calls[1].id


@pytest.mark.parametrize(
    ("output", "reason", "fields", "content", "calls", "finish_reason"),
    [
        ("", "stop", {}, "", 0, "stop"),
        ("a<|assistant|>b", "stop", {}, "ab", 0, "stop"),
        (call(1), "stop", {}, None, 1, "tool_calls"),
        (call(1), "stop", {"tool_choice": "none"}, call(1), 0, "stop"),
        (call(1) + call(2), "length", {"parallel_tool_calls": False}, None, 1, "tool_calls"),
        (call(1) + call(2).removesuffix("</tool_call>"), "length", {}, None, 1, "length"),
        (call(1).removesuffix("</tool_call>"), "stop", {}, None, 1, "tool_calls"),
        (f"<think>END</think>{call('END')}a END b", "length", {"stop": "END"}, "a ", 1, "tool_calls"),
        ("a EN", "length", {"stop": ["END"]}, "a EN", 0, "length"),
    ],
)
def test_how_a_chat_ends(client, engine, output, reason, fields, content, calls, finish_reason):
    engine.output, engine.reason = output, reason
    (choice,) = client.ask(CHAT, tools=[ADD_FOR[CHAT]], **fields).json["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, finish_reason)
    assert len(choice["message"].get("tool_calls", ())) == calls


def test_a_completion_is_not_parsed_and_stops_anywhere(client, engine, tokenizer):
    engine.output = " <think>a END b"
    answer = client.ask(COMPLETIONS, stop="END", echo=True, n=2).json
    assert [choice["text"] for choice in answer["choices"]] == ["Hello! <think>a "] * 2
    assert answer["usage"]["completion_tokens"] == 2 * len(tokenizer.encode(" <think>a END"))
    chunks = client.ask(COMPLETIONS, stop="END", stream=True).events[:-1]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " <think>a "


def test_message_blocks_start_grow_and_stop_in_turn(client, engine):
    engine.output = OUTPUT
    fields = {"tools": [ADD_FOR[MESSAGES]], "thinking": {"type": "adaptive"}}
    events = client.ask(MESSAGES, stream=True, **fields).events
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    edges = [(event["type"], event["index"]) for event in events[1:-2] if "delta" not in event]
    assert edges == [(f"content_block_{edge}", index) for index in range(5) for edge in ("start", "stop")]

    whole = anthropic.types.Message.model_validate(client.ask(MESSAGES, **fields).json)
    with client.anthropic().messages.stream(model="", max_tokens=9, messages=HELLO, **fields) as stream:
        streamed = stream.get_final_message()
    assert streamed.usage == whole.usage
    for message in (whole, streamed):
        thought, wait, one, two, done = message.content
        assert (thought.thinking, wait.text + done.text) == ("Hm 🙂", "Wait. Done.")
        assert (one.input, two.input, message.stop_reason) == ({"a": 1}, {"a": 2}, "tool_use")


def test_a_message_goes_on_from_the_assistant_s_start_and_names_its_stop_sequence(client, engine):
    engine.output = " four. END"
    start = {"role": "assistant", "content": "It is"}
    answer = client.ask(MESSAGES, messages=[*HELLO, start], stop_sequences=["."]).json
    assert engine.next_job().prompt.endswith("<|assistant|><think></think>It is")
    assert answer["content"] == [{"type": "text", "text": " four"}]
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", ".")


@pytest.mark.parametrize(("reason", "status"), [("stop", "completed"), ("length", "incomplete")])
def test_response_events_add_up_to_the_response(client, engine, tokenizer, reason, status):
    engine.output, engine.reason = OUTPUT, reason
    tools = [{**ADD_FOR[RESPONSES], "strict": False}]
    answer = client.ask(RESPONSES, stream=True, tools=tools, reasoning={"effort": "low"})
    events = answer.events
    TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert f"event: response.{status}\ndata: {json.dumps(events[-1])}\n\n" in answer.text

    response = events[-1]["response"]
    assert response["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    texts = [item.get("arguments") or item["content"][0]["text"] for item in response["output"]]
    assert texts == ["Hm 🙂", "Wait.", '{"a": 1}', '{"a": 2}', " Done."]
    assert texts == ["".join(e.get("delta", "") for e in events if e.get("output_index") == i) for i in range(5)]
    assert response["output"][-1]["status"] == response["status"] == status
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(tokenizer.encode("Hm 🙂</think>"))
