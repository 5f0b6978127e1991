"""Requests stay alive while the model loads, and while a call is held back."""

import threading
from contextlib import ExitStack, contextmanager

import pytest

from mlxglm.engine.engine import Engine
from mlxglm.errors import CheckpointError
from mlxglm.hub.locate import DEMO_FOLDER
from mlxglm.loading import build
from mlxglm.server import respond
from mlxglm.server.options import ServerOptions
from mlxglm.server.run import serve
from mlxglm.settings import Settings
from tests.chat.cases import user
from tests.server.harness import ADD_FOR, BODIES, CHAT, HELLO, MESSAGES, RESPONSES, running_server

COUNTED = {CHAT: b'"delta": {}', MESSAGES: b'"delta": {"stop_reason": null', RESPONSES: b"event: response.in_progress"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(respond, "KEEP_ALIVE_SECONDS", 0.01)


@contextmanager
def loading_engine(tokenizer, monkeypatch, build_model=build.build_model):
    """An engine whose load goes on only once the event is set."""
    go = threading.Event()
    monkeypatch.setattr(build, "build_model", lambda *arguments: go.wait() and build_model(*arguments))
    try:
        yield Engine(DEMO_FOLDER, Settings(context_length=256, prompt_cache="off"), tokenizer, wait=False), go
    finally:
        go.set()


def read_keep_alives(response, path):
    lines = iter(response.readline, b"")
    assert all(any(COUNTED[path] in line for line in lines) for _ in range(3))


def test_requests_are_checked_and_kept_alive_while_the_model_loads(tokenizer, monkeypatch):
    with (
        loading_engine(tokenizer, monkeypatch) as (engine, go),
        running_server(engine, tokenizer, sampling={"temperature": 0}, max_tokens=2) as client,
        ExitStack() as stack,
    ):

        def begin(path, **fields):
            return stack.enter_context(client.open("POST", path, {**BODIES[path], **fields})).getresponse()

        health = client.get("/health")
        assert (health.status, health.json["status"], client.get("/stats").status) == (503, "loading", 503)
        assert client.get("/v1/models").json["data"][0]["context_length"] == 256
        assert "> 256 maximum" in client.ask(CHAT, messages=[user("a " * 300)]).json["error"]["message"]
        assert client.get("/page/state").json["load"] == {"fraction": 0, "seconds_left": None, "cached_tokens": 0}
        whole, streams = begin(CHAT), {path: begin(path, stream=True) for path in COUNTED}
        assert whole.read(2) == b"\n\n"
        for path, response in streams.items():
            read_keep_alives(response, path)
        go.set()
        assert all(b'"Hello' in response.read() for response in (whole, *streams.values()))
        assert client.get("/health").status == 200
        assert client.get("/page/state").json["load"] is None


def test_a_failed_load_fails_the_waiting_requests_and_the_server(tokenizer, monkeypatch, capsys):
    def fail(*_):
        raise CheckpointError("A shard is damaged.")

    with (
        loading_engine(tokenizer, monkeypatch, fail) as (engine, go),
        running_server(engine, tokenizer) as client,
        client.open("POST", MESSAGES, {**BODIES[MESSAGES], "stream": True}) as connection,
    ):
        response, background = connection.getresponse(), client.ask(RESPONSES, background=True).json
        go.set()
        assert b"A shard is damaged." in response.read()
        assert client.get(f"{RESPONSES}/{background['id']}").json["status"] == "queued"  # for the next start
    with pytest.raises(CheckpointError, match="damaged"):
        serve(lambda: engine, ServerOptions("demo", port=0))
    assert "Serving" not in capsys.readouterr().err


@pytest.mark.parametrize("path", COUNTED)
def test_a_call_that_is_held_back_is_kept_alive(client, engine, path):
    engine.output = None
    with client.open("POST", path, {**BODIES[path], "tools": [ADD_FOR[path]], "stream": True}) as connection:
        job, response = engine.next_job(), connection.getresponse()
        job.say("7<tool_call>add<arg_key>a</arg_key><arg_value>1")
        assert any(b'"7"' in line for line in iter(response.readline, b""))
        read_keep_alives(response, path)
        job.finish()
        response.read()


def test_anthropic_s_sdk_takes_keep_alives_inside_a_block(client, engine):
    engine.output = None
    with client.anthropic().messages.stream(model="", max_tokens=9, messages=HELLO) as stream:
        (job := engine.next_job()).say("7")
        assert all(any(event.type == kind for event in stream) for kind in ("text", "message_delta"))
        job.say("8")
        job.finish()
        message = stream.get_final_message()
    assert ([b.text for b in message.content], message.stop_reason, message.usage.output_tokens) == (
        ["78"],
        "end_turn",
        2,
    )
