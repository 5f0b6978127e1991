import subprocess
import sys

import pytest

from mlxglm.chat import render
from mlxglm.errors import RequestError
from tests.chat.cases import cases, tool, user
from tests.paths import ROOT


@cases("render")
def test_the_prompt_is_the_official_one(case):
    assert render(case["messages"], case["tools"], **case["options"]) == case["expected"]


def test_thinking_is_off_by_default_and_null_options_are_unset():
    history = [user("a"), {"role": "assistant", "content": "b", "reasoning": "old"}, user("c")]
    expected = "[gMASK]<sop><|user|>a<|assistant|><think></think>b<|user|>c<|assistant|><think></think>"
    assert render(history) == expected
    assert render(history, enable_thinking=None, clear_thinking=None, add_generation_prompt=None) == expected


def test_defer_loading_beside_the_function_hides_the_tool():
    assert "<tools>\n</tools>" in render([user("hi")], [{**tool("hidden"), "defer_loading": True}])


def test_a_reference_without_tools_is_an_unknown_name():
    result = {"role": "tool", "content": [{"type": "tool_reference", "name": "mail"}]}
    assert "<|observation|><tool_response><tools>\n</tools></tool_response>" in render([result])


@pytest.mark.parametrize(
    ("messages", "tools", "param"),
    [
        ([], None, "messages"),
        ("hi", None, "messages"),
        (["hi"], None, "messages[0]"),
        ([{"role": "narrator"}], None, "messages[0].role"),
        ([{"role": ["user"]}], None, "messages[0].role"),
        ([user(7)], None, "messages[0].content"),
        ([user([{"type": "file"}])], None, "messages[0].content[0]"),
        ([user([{"type": "text", "text": 7}])], None, "messages[0].content[0].text"),
        ([user([{"output": "x"}])], None, "messages[0].content[0]"),
        ([{"role": "tool", "content": [{"output": "x"}, "y"]}], None, "messages[0].content"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], None, "messages[0].tool_calls[0].function.name"),
        ([user("hi")], [{"type": "function", "function": {}}], "tools[0]"),
        ([user("hi")], {}, "tools"),
    ],
)
def test_malformed_input_names_its_field(messages, tools, param):
    with pytest.raises(RequestError) as caught:
        render(messages, tools)
    assert caught.value.param == param


def test_the_library_loads_nothing_heavy():
    program = (
        "import sys; from mlxglm.chat import ChatTokenizer; ChatTokenizer('mlxglm/demo'); "
        "print([name for name in ('mlx', 'transformers', 'jinja2', 'numpy') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "[]\n"
