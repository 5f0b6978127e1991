"""Running for days: slow work, faults, disconnects, guards, logs and shutdown."""

import http.client
import json
import logging
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from mlxglm.engine.outputs import Outcome, Progress
from mlxglm.errors import PeerError, ReadError, SettingsError
from mlxglm.server import respond
from mlxglm.server.options import ServerOptions
from mlxglm.server.run import serve
from tests.paths import ROOT
from tests.server.harness import (
    BODIES,
    CHAT,
    MESSAGES,
    PATIENCE_SECONDS,
    RESPONSES,
    Client,
    answer_of,
    running_server,
    wait_until,
)
from tests.server.scripted import ScriptedEngine


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(respond, "KEEP_ALIVE_SECONDS", 0.01)


@contextmanager
def pending(client, engine, path=CHAT, **fields):
    """A request's connection and its job, which the test drives."""
    engine.output = None
    with client.open("POST", path, {**BODIES[path], **fields}) as connection:
        yield connection, engine.next_job()


@pytest.mark.parametrize(
    ("path", "idle"), [(CHAT, b'"delta": {}'), (MESSAGES, b"event: ping"), (RESPONSES, b"response.in_progress")]
)
def test_a_slow_stream_carries_progress_and_idle_events(client, engine, impatient, path, idle):
    with pending(client, engine, path, stream=True) as (connection, job):
        job.apply(Outcome(Progress(0.25, 90.0, 2)))
        lines = iter(connection.getresponse().readline, b"")
        for _ in range(3):
            comment = next(line for line in lines if line.startswith(b": progress "))
            assert any(idle in line for line in lines)
    assert json.loads(comment.removeprefix(b": progress ")) == {
        "fraction": 0.25,
        "seconds_left": 90,
        "cached_tokens": 2,
    }


def test_a_slow_whole_reply_is_kept_alive_with_line_feeds(client, engine, impatient):
    with pending(client, engine) as (connection, job):
        response = connection.getresponse()
        assert response.read(2) == b"\n\n"
        job.say("Late.")
        job.finish()
        assert json.loads(response.read())["choices"][0]["message"]["content"] == "Late."


def test_a_fault_after_the_status_breaks_the_body_off(client, engine, impatient):
    with pending(client, engine) as (connection, job):
        response = connection.getresponse()
        job.finish("error", ReadError("Disk gone."))
        with pytest.raises(http.client.IncompleteRead) as caught:
            response.read()
    assert json.loads(caught.value.partial)["error"]["message"] == "Disk gone."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_fault_reaches_its_own_request_only(client, engine, path, stream):
    with (
        pending(client, engine) as (healthy, healthy_job),
        pending(client, engine, path, stream=stream) as (connection, job),
    ):
        job.say("Par")
        job.finish("error", ReadError("Disk gone."))
        answer = answer_of(connection)
        healthy_job.finish()
        assert answer_of(healthy).status == 200
    last = [event for event in answer.events if event != "[DONE]"][-1] if stream else answer.json
    assert answer.status == (200 if stream else 500)
    assert last.get("response", last)["error"]["message"] == "Disk gone."


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_every_choice(client, engine, stream):
    with pending(client, engine, stream=stream, n=2):
        engine.next_job()
    wait_until(lambda: all(job.finish_reason for job in engine.jobs))
    assert [job.finish_reason for job in engine.jobs] == ["cancelled"] * 2


def test_a_stop_string_ends_the_sequence_as_a_stop(client, engine):
    with pending(client, engine, stop="b") as (connection, job):
        job.say("a b")
        assert answer_of(connection).json["choices"][0]["finish_reason"] == "stop"
    assert job.finish_reason == "stop"


def test_a_full_queue_is_a_429_that_leaves_nothing_running(client, engine):
    engine.output, engine.room = None, 1
    answer = client.ask(CHAT, n=2, stream=True)
    assert (answer.status, answer.json["error"]["type"]) == (429, "rate_limit_error")
    assert int(answer.headers["Retry-After"]) > 0
    assert engine.sequences() == []


def test_a_request_is_one_log_line_without_its_text_and_is_counted(tokenizer, caplog):
    caplog.set_level(logging.INFO, "mlxglm")
    with running_server(ScriptedEngine(tokenizer), tokenizer) as client:
        client.send("POST", f"{CHAT}?secret", {"messages": [{"role": "user", "content": "secret"}]})
        client.get("/secret")
        metrics = client.get("/metrics").text
    answered, missing = caplog.messages
    assert answered.startswith(f"POST {CHAT} 200 ")
    assert "(2 cached)" in answered
    assert missing.startswith("GET (no route) 404 ")
    assert "secret" not in caplog.text + metrics
    assert f'mlxglm_requests_total{{route="{CHAT}",status="200"}} 1.0' in metrics


def test_the_api_key_guards_all_but_the_page_and_health(tokenizer):
    with running_server(ScriptedEngine(tokenizer), tokenizer, api_key="sesame") as client:
        assert [client.get(path).status for path in ("/", "/chat.js", "/health")] == [200] * 3
        assert [client.get(path).status for path in ("/v1/models", "/stats", "/metrics", "/page/state")] == [401] * 4
        assert client.send("POST", "/page/markdown", "text").status == 401
        assert [client.ask(path).json["error"]["type"] for path in BODIES] == ["authentication_error"] * 4
        offers = [("Authorization", "Bearer sesame"), ("X-Api-Key", "sesame"), ("X-Api-Key", "s\xe9same")]
        assert [client.get("/stats", dict([offer])).status for offer in offers] == [200, 200, 401]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "["}, 403),
    ],
)
def test_another_site_cannot_drive_a_loopback_server(client, engine, headers, status):
    answer = client.send("POST", CHAT, BODIES[CHAT], headers)
    assert (answer.status, len(engine.jobs)) == (status, status == 200)
    assert "Access-Control-Allow-Origin" not in answer.headers


def test_an_allowed_origin_gets_cors_headers(tokenizer):
    origin = {"Origin": "https://app.example"}
    options = {"allowed_origins": ("https://app.example",), "api_key": "sesame"}
    with running_server(ScriptedEngine(tokenizer), tokenizer, **options) as client:
        preflight = client.send("OPTIONS", CHAT, headers={**origin, "Access-Control-Request-Headers": "x-api-key"})
        streamed = client.send("POST", CHAT, {**BODIES[CHAT], "stream": True}, {**origin, "X-Api-Key": "sesame"})
        assert client.get("/health", {"Host": "app.example"}).status == 200
        assert client.get("/health", {"Origin": "https://other.example"}).status == 403
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    assert (streamed.status, streamed.headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")


@pytest.mark.parametrize("fields", [{"port": 70000}, {"api_key": ""}, {"allowed_origins": ("app.example",)}])
def test_bad_options_are_refused(fields):
    with pytest.raises(SettingsError):
        ServerOptions("demo", **fields)


def test_a_port_in_use_is_refused_before_loading(tokenizer):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SettingsError, match=r"in use.*--port"):
        serve(lambda: pytest.fail("loaded"), ServerOptions("demo", port=taken.getsockname()[1]))


def test_health_fails_with_the_engine(client, engine):
    engine.failure = PeerError("Mac 2 died.")
    assert (client.get("/health").status, client.get("/health").json["message"]) == (503, "Mac 2 died.")


SERVE = """
import sys, threading
from mlxglm.chat import ChatTokenizer
from mlxglm.errors import PeerError
from mlxglm.server.options import ServerOptions
from mlxglm.server.run import serve
from tests.server.scripted import ScriptedEngine

tokenizer = ChatTokenizer("mlxglm/demo")
engine = ScriptedEngine(tokenizer)
engine.output = None

def obey():
    for line in sys.stdin:
        exec(line)

threading.Thread(target=obey, daemon=True).start()
try:
    serve(lambda: engine, ServerOptions("demo", port=0))
finally:
    print(engine.closed)
"""


@contextmanager
def server_process():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVE], cwd=ROOT, text=True, **pipes) as process:
        try:
            port = int(process.stderr.readline().rpartition(":")[2])
            assert "#owner=" in process.stderr.readline()
            yield process, Client(port)
        finally:
            process.kill()


def test_a_signal_lets_requests_finish_and_a_second_ends_the_process():
    with server_process() as (process, client), client.open("POST", CHAT, BODIES[CHAT]) as quick:
        wait_until(lambda: client.get("/stats").json["jobs"])
        with client.open("POST", CHAT, BODIES[CHAT]):
            wait_until(lambda: len(client.get("/stats").json["jobs"]) == 2)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: client.get("/health").status == 503)
            assert client.ask(CHAT).status == 503
            print("engine.jobs[0].finish()", file=process.stdin, flush=True)
            assert answer_of(quick).status == 200
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_SECONDS) == 128 + signal.SIGINT


def test_a_signal_ends_the_requests_that_outlast_the_wait():
    with server_process() as (process, client), client.open("POST", CHAT, BODIES[CHAT]) as slow:
        wait_until(lambda: client.get("/stats").json["jobs"])
        print("sys.modules['mlxglm.server.run'].GRACE_SECONDS = 0; print(flush=True)", file=process.stdin, flush=True)
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert "shutting down" in answer_of(slow).json["error"]["message"]
        assert (process.communicate(timeout=PATIENCE_SECONDS), process.returncode) == (("True\n", ""), 0)


def test_a_dead_engine_fails_its_requests_and_the_server():
    with server_process() as (process, client), client.open("POST", CHAT, BODIES[CHAT]) as connection:
        wait_until(lambda: client.get("/stats").json["jobs"])
        print("engine.failure = PeerError('Mac 2 died.')", file=process.stdin, flush=True)
        answer = answer_of(connection)
        assert (answer.status, answer.json["error"]["message"]) == (503, "Mac 2 died.")
        assert "PeerError: Mac 2 died." in process.communicate(timeout=PATIENCE_SECONDS)[1]
