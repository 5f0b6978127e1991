import json
import random
import sys
from dataclasses import asdict
from itertools import pairwise

import pytest

from mlxglm.chat import Reply, ReplyParser, ToolCall, parse, render
from tests.chat.cases import cases, tool

TOOLS = [tool("f", s={"type": "string"}), tool("my tool")]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


def in_pieces(pieces, *, thinking=False, tools=TOOLS, truncated=False):
    parser = ReplyParser(thinking=thinking, tools=tools)
    return sum(map(parser.feed, pieces), Reply()) + parser.finish(truncated=truncated)


def argument(key, value):
    return f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"


def called(name="f", **arguments):
    return Reply(tool_calls=[ToolCall(name, arguments)])


@cases("parse")
def test_cases_whole_by_character_and_cut_anywhere(case):
    text, options = case["output"], {"thinking": case["thinking"], "tools": case["tools"]}
    expected = json.dumps(case["expected"], sort_keys=True)  # As text, so that true is not 1.
    assert json.dumps(asdict(parse(text, **options)), sort_keys=True) == expected
    for pieces in [list(text), *([text[:i], text[i:]] for i in range(len(text) + 1))]:
        assert json.dumps(asdict(in_pieces(pieces, **options)), sort_keys=True) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" \n<think>a</think></think> b", Reply("a", "b")),
        ("a</thi", Reply(content="a</thi")),
        ("<think><tool_call>f</tool_call></think>b", called() + Reply(content="b")),
        ("<think><tool_call>g</tool_call></think>b", Reply("<tool_call>g</tool_call>", "b")),
        ("<think>use <tool_call>f", Reply("use <tool_call>f")),
        ("<think><tool_call>f</think>b", Reply("<tool_call>f", "b")),
        ("<tool_call><tool_call> my tool </tool_call>", Reply(content="<tool_call>") + called("my tool")),
        (f"<tool_call>{'x' * 129}</tool_call>", Reply(content=f"<tool_call>{'x' * 129}</tool_call>")),
        (f"<tool_call>f{argument(' s ', 'a')}{argument('s', 'b')}</tool_call>", called(s="b")),
        (f"<tool_call>f{argument('s', '</think></arg_value> ')}</tool_call>", called(s="</think></arg_value> ")),
        ("<tool_call>f<arg_key>s</arg_key> a</arg_value> </tool_call>", called(s=" a")),
        ("<tool_call>f<arg_key>s</tool_call> b", Reply(content="<tool_call>f<arg_key>s</tool_call> b")),
        (
            "<tool_call>f<arg_key>s</arg_key>a</arg_value>b</tool_call><tool_call>f</tool_call>",
            Reply(content="<tool_call>f<arg_key>s</arg_key>a</arg_value>b</tool_call>") + called(),
        ),
        ("a <tool_call>f<arg_key>s<arg_value>never closed", Reply(content="a")),
        ("a <tool_call>f<arg_k", Reply(content="a")),
        ("a <tool_call>f<b", Reply(content="a <tool_call>f<b")),
        ("a <tool_call>", Reply(content="a")),
        (f"<tool_call>f{argument('s', 'a')}</tool_c", Reply()),
        (f"<tool_call>g{argument('s', 'a')}", Reply()),
    ],
)
def test_damaged_and_unusual_output(text, expected):
    assert parse(text, tools=TOOLS) == expected
    assert in_pieces(text) == expected


@pytest.mark.parametrize(("tail", "arguments"), [("", {}), ("</arg_value>", {}), (argument("s", "a"), {"s": "a"})])
def test_a_missing_closer_is_forgiven_only_after_a_stop_token(tail, arguments, caplog):
    assert in_pieces([f"<tool_call>f{tail}"]) == called(**arguments)
    assert not caplog.records
    assert in_pieces([f"<tool_call>f{tail}"], truncated=True) == Reply()
    assert "dropped" in caplog.text


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": ["string", "integer"]}, "42", 42),
        ({"type": ["string", "integer"]}, "4.5", "4.5"),
        ({"type": "integer"}, " 123456789012345678901234567890\n", 123456789012345678901234567890),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "array"}, "[Infinity]", "[Infinity]"),
        ({"allOf": [{"type": "number"}, {"type": ["integer", "null"]}]}, "2", 2),
        ({"allOf": [{"type": "number"}, {"type": ["integer", "null"]}]}, "null", "null"),
        ({"oneOf": [{"const": "1"}, {"const": False}]}, "1", "1"),
        ({"oneOf": [{"const": "1"}, {"const": False}]}, "false", False),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"$ref": "other.json#/a"}, "1", 1),
        ({"$ref": "#/properties/x/a~1b/0", "a/b": [{"type": "string"}]}, "1", "1"),
        ({"type": 7, "anyOf": "x"}, "1", 1),
        pytest.param({}, "[" * 100_000, "[" * 100_000, id="too-deep"),
    ],
)
def test_the_schema_types_a_value(schema, text, expected):
    (call,) = parse(f"<tool_call>f{argument('x', text)}</tool_call>", tools=[tool("f", x=schema)]).tool_calls
    assert repr(call.arguments["x"]) == repr(expected)


def test_only_the_undecided_is_held_back():
    parser = ReplyParser(tools=TOOLS)
    steps = [("a <", "a"), ("b", " <b"), ("</thi", "</thi"), ("<tool_call> is", ""), (" a", "<tool_call> is a")]
    assert [(text, parser.feed(text).content) for text, _ in steps] == steps
    assert parser.feed("<tool_call>f</tool_call>") == called()


def test_any_output_cut_anyhow_gives_the_same_reply():
    rng = random.Random(0)
    words = [*TAGS, "<tool_call>f", "<tool_call>f<arg_key>s</arg_key>", argument("s", "1"), "</arg_value></tool_call>"]
    words += ["f", "g", "my", " tool", " ", "\n", "<", "</", "<arg_", "</tool", ">", "好", "[1]"]
    words += ["<tool_call>f</tool_call>", f"<tool_call>g{argument('s', '1')}"]
    calls = 0
    for _ in range(4000):
        text = "".join(rng.choices(words, k=rng.randint(0, 14)))
        options = {"thinking": rng.random() < 0.5, "truncated": rng.random() < 0.5}
        whole = in_pieces([text], **options)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 30)))
        assert in_pieces([text[a:b] for a, b in pairwise([0, *cuts, len(text)])], **options) == whole, text
        assert whole.content == whole.content.strip()
        calls += len(whole.tool_calls)
    assert calls > 400


def test_a_rendered_turn_parses_back():
    rng = random.Random(1)

    def text():
        return "".join(rng.choices(["a", " ", "\n", "<", "好", '"', "\\", "1", "</arg_key>"], k=rng.randint(0, 8)))

    for _ in range(300):
        calls = [ToolCall("f", {"s": text(), "n": [rng.random(), None, {"k": text()}]}) for _ in range(2)]
        reply = Reply(text(), text().strip(), calls)
        prompt = render([{"role": "assistant", **asdict(reply)}], add_generation_prompt=False)
        assert parse(prompt.partition("<think>")[2], thinking=True, tools=TOOLS) == reply


def work(text, piece_length):
    """Lines run, plus the length of every new string that a frame or its object holds."""
    total, seen = 0, {}

    def trace(frame, event, _):
        nonlocal total
        total += 64
        for name, value in [*frame.f_locals.items(), *getattr(frame.f_locals.get("self"), "__dict__", {}).items()]:
            if isinstance(value, str) and value is not text and seen.get((frame.f_code, name)) is not value:
                seen[frame.f_code, name] = value
                total += len(value)
        return trace

    parser, previous = ReplyParser(tools=TOOLS), sys.gettrace()
    pieces = [text[i : i + piece_length] for i in range(0, len(text), piece_length)]
    sys.settrace(trace)
    try:
        for piece in pieces:
            parser.feed(piece)
        parser.finish()
    finally:
        sys.settrace(previous)
    return total


@pytest.mark.parametrize("piece_length", [64, 1 << 20])
@pytest.mark.parametrize(
    ("head", "unit"),
    [
        ("", " "),
        ("a", " "),
        ("<think>", "word "),
        ("", "<tool_call>"),
        ("<tool_call>f", " "),
        ("<tool_call>f<arg_key>", "k"),
        ("<tool_call>f<arg_key>s</arg_key><arg_value>", "</arg_value> x"),
        ("<tool_call>f<arg_key>s</arg_key><arg_value></arg_value>", " "),
        ("", "<tool_call>f<arg_key>"),
    ],
)
def test_work_is_linear_in_the_output(head, unit, piece_length):
    repeats = 60 if "<" in unit else 4000 // len(unit)
    short, long = (work(head + unit * count, piece_length) for count in (repeats, 4 * repeats))
    assert long < 4.3 * short
