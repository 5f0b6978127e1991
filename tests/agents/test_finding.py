"""Telling an mlxglm server from whatever else has the port."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mlxglm.agents import probe as probing
from mlxglm.agents import server as agent_server
from mlxglm.agents.agent import Endpoint
from mlxglm.agents.probe import NotReady, probe
from mlxglm.chat import ChatTokenizer
from mlxglm.engine.engine import Engine
from mlxglm.errors import SettingsError
from mlxglm.hub.locate import DEMO_FOLDER
from mlxglm.settings import Settings
from tests.server.harness import running_server


@pytest.fixture(scope="module")
def served():
    tokenizer = ChatTokenizer(DEMO_FOLDER)
    engine = Engine(DEMO_FOLDER, Settings(context_length=2048), tokenizer)
    with running_server(engine, tokenizer, api_key="secret") as client:
        yield engine, client


def test_a_running_server_is_used_and_flags_for_another_are_pointed_out(served, caplog):
    _, client = served
    with agent_server.running(
        agent_server.ServerSpec("other", client.port, "secret", Settings(), ["--batch=2"])
    ) as server:
        assert server == Endpoint(client.url, "secret", "demo", 2048, server.first_token_seconds)
        assert 0 < server.first_token_seconds[1000][0] < server.first_token_seconds[32_000][0]
    assert "not changed by --model=other --batch=2" in caplog.text
    assert client.get("/health").status == 200


@pytest.mark.parametrize(("key", "message"), [(None, "needs an API key"), ("wrong", "needs another API key")])
def test_the_key_must_be_right(served, key, message):
    with pytest.raises(SettingsError, match=message):
        probe(served[1].port, key)


def test_a_server_that_is_loading(served, monkeypatch):
    engine, client = served
    monkeypatch.setattr(engine, "has_loaded", False)
    assert probe(client.port, "secret") is NotReady.LOADING


@pytest.mark.parametrize(
    ("status", "body"), [(200, b"<html>"), (200, b'{"status": "ok"}'), (401, b'{"error": {"message": "Log in."}}')]
)
def test_another_program_is_refused_and_never_sees_the_key(status, body):
    seen = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            self.wfile.write(b"HTTP/1.0 %d Whatever\r\n\r\n%s" % (status, body))

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request).start()
        with pytest.raises(SettingsError, match="not an mlxglm server"):
            probe(other.server_port, "secret")
    assert "secret" not in seen[0]


def test_a_silent_program_is_given_up_on(monkeypatch):
    monkeypatch.setattr(probing, "TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(agent_server, "SILENCE_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SettingsError, match="does not answer"):
        agent_server.describe(agent_server.ServerSpec("demo", silent.getsockname()[1], None, Settings(), []))
