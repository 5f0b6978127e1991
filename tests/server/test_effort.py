"""Each API's thinking switches, with GLM-5.2's template and with one that always thinks, as GLM-5.3's does."""

import re

import pytest

from mlxglm.chat import ChatTokenizer
from mlxglm.hub.locate import DEMO_FOLDER
from tests.server.harness import CHAT, HELLO, MESSAGES, RESPONSES, running_server
from tests.server.scripted import ScriptedEngine

ALWAYS_THINKS = (
    "[gMASK]<sop><|system|>Reasoning Effort: {{ {'low': 'Low', 'high': 'High'}.get(reasoning_effort, 'Max') }}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}<|assistant|><think>"
)


@pytest.fixture(scope="module")
def always(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "template.jinja"
    path.write_text(ALWAYS_THINKS)
    return ChatTokenizer(DEMO_FOLDER, path)


def effort_in(tokenizer, ids):
    match = re.search(r"Reasoning Effort: (\w+)", tokenizer.decode(ids))
    return match and match[1]


def effort_of(tokenizer, path, fields, **options):
    engine = ScriptedEngine(tokenizer)
    with running_server(engine, tokenizer, **options) as client:
        assert client.ask(path, **fields).status == 200
    return effort_in(tokenizer, engine.next_job().request.prompt)


@pytest.mark.parametrize(
    ("path", "fields", "glm_5_2", "glm_5_3"),
    [
        (CHAT, {}, None, "Low"),
        (CHAT, {"enable_thinking": False, "reasoning_effort": "high"}, None, "Low"),
        (CHAT, {"enable_thinking": True}, "Max", "Max"),
        (CHAT, {"reasoning_effort": "none"}, None, "Low"),
        (CHAT, {"reasoning_effort": "minimal"}, None, "Low"),
        (CHAT, {"reasoning_effort": "low"}, "High", "Low"),
        (CHAT, {"reasoning_effort": "medium"}, "High", "High"),
        (CHAT, {"reasoning_effort": "xhigh"}, "Max", "Max"),
        (CHAT, {"chat_template_kwargs": {"reasoning_effort": "high"}}, None, "High"),
        (CHAT, {"chat_template_kwargs": {"reasoning_effort": "none"}}, None, "Low"),
        (RESPONSES, {"reasoning": {"effort": "none"}}, None, "Low"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "High", "Low"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, None, "Low"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "High", "Low"),
    ],
)
def test_off_is_the_lowest_effort(tokenizer, always, path, fields, glm_5_2, glm_5_3):
    assert (effort_of(tokenizer, path, fields), effort_of(always, path, fields)) == (glm_5_2, glm_5_3)


def test_the_servers_default_and_the_library_agree(tokenizer, always):
    assert (tokenizer.always_thinks, always.always_thinks) == (False, True)
    assert effort_of(always, CHAT, {}, thinking=True) == "Max"
    options = {}, {"enable_thinking": False}, {"enable_thinking": True}, {"reasoning_effort": "high"}
    prompts = [always.encode_chat(HELLO, **each) for each in options]
    assert [effort_in(always, prompt.ids) for prompt in prompts] == ["Low", "Low", "Max", "High"]
    assert all(prompt.thinking for prompt in prompts)
