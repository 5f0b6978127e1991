"""The terminal chat."""

import io
import re

import pytest
from rich.console import Console

from mlxglm.chat import ChatTokenizer, Reply
from mlxglm.cli import progress
from mlxglm.cli.conversation import converse
from mlxglm.cli.transcript import Transcript
from mlxglm.engine.engine import Engine
from mlxglm.engine.reply import Delta
from mlxglm.engine.request import Sampling
from mlxglm.hub.locate import DEMO_FOLDER
from mlxglm.settings import Settings

TOKENIZER = ChatTokenizer(DEMO_FOLDER)


@pytest.fixture(scope="module")
def engine():
    with Engine(DEMO_FOLDER, Settings(context_length=256, prompt_cache="memory"), TOKENIZER) as engine:
        yield engine


@pytest.fixture
def chat(engine, monkeypatch, capsys):
    def run(text, **options):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        defaults = {"sampling": Sampling(temperature=0), "thinking": False, "max_tokens": None, "system": None}
        converse(engine, TOKENIZER, **defaults | options)
        return capsys.readouterr()

    return run


def test_the_conversation_and_its_cache_carry_across_turns(chat):
    out, err = chat("My name is Ada.\n\nWhat is my name?\n/new\nWhat is my name?\n/exit\nHello!\n")
    _, remembered, forgotten = out.splitlines()
    assert remembered == "Your name is Ada."
    assert "Ada" not in forgotten
    cached = re.findall(r"\((\d+) cached\), \d+ out · [\d.]+ tok/s · \d+% expert hits", err)
    assert len(cached) == 3
    assert int(cached[1]) > 0


def test_piped_output_is_the_content_alone(chat):
    out, err = chat('"""\nHello!\n"""\n', thinking=True, system="Be brief.")
    assert out == "Hello! How can I help you today?\n"
    assert err.startswith("The user greets me.\n\n")


def test_a_message_past_the_context_is_dropped_and_the_chat_goes_on(chat):
    out, err = chat("a " * 300 + "\nThanks!\n")
    assert "--context-length" in err
    assert out == "You are welcome!\n"


def test_ctrl_c_stops_the_reply_and_keeps_what_there_is(chat, monkeypatch):
    prompts, follow = [], progress.follow

    def interrupted(sequence, tokenizer):
        prompts.append(TOKENIZER.decode(sequence.request.prompt))
        for update in follow(sequence, tokenizer):
            yield update
            if isinstance(update, Delta) and update.reply.content.endswith("2"):
                raise KeyboardInterrupt

    monkeypatch.setattr(progress, "follow", interrupted)
    out, err = chat("Count to 40.\nThanks!\n")
    assert (out.splitlines()[0], err.splitlines()[0]) == ("1, 2", "Stopped.")
    assert "</think>1, 2<|user|>Thanks!" in prompts[1]


def screen(output):
    """The lines that a terminal is left with, for the few controls that a live display uses."""
    lines, row = [""], 0
    for piece in re.split(r"(\x1b\[[0-9;?]*[A-Za-z]|\n|\r)", output):
        if piece == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif not piece.startswith(("\x1b[", "\r")):
            lines[row] += piece
    return [line.strip() for line in lines if line.strip()]


def test_a_terminal_gets_dim_reasoning_then_markdown_with_each_line_once():
    console = Console(file=io.StringIO(), force_terminal=True, width=60, height=8, _environ={"TERM": "xterm"})
    code = [f"x{i}" for i in range(12)]
    text = "Use **<div>** [red]\x1b]0;title\x07\n\n1. one\n\n2. two\n\n```\n" + "\n\n".join(code) + "\n```\nEnd."
    with Transcript(console) as transcript:
        transcript.add(Reply(reasoning="[Hm]"))
        for start in range(0, len(text), 3):
            transcript.add(Reply(content=text[start : start + 3]))
    output = console.file.getvalue()
    assert screen(output) == ["[Hm]", "Use <div> [red]]0;title", "1 one", "2 two", *code, "End."]
    assert "\x1b[2m[Hm]" in output
    assert "\x1b[1m<div>" in output
    assert "\x1b[1A\x1b[2K" * 8 not in output  # Never a redraw of more lines than the screen has.
    assert transcript.reply == Reply("[Hm]", text)
