"""`mlxglm chat` beside a server, which here is its stores and a scripted engine."""

import logging
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from mlxglm.chat import ChatTokenizer
from mlxglm.cli import app
from mlxglm.cli.startup import Launch
from mlxglm.hub.locate import DEMO_FOLDER, locate
from mlxglm.replies.conversations import Conversation, Turn
from mlxglm.replies.opening import open_conversations
from mlxglm.replies.prompts import ServedModel
from mlxglm.server.options import ServerOptions
from mlxglm.server.stores import Stores
from mlxglm.terminal import open_chat
from mlxglm.terminal.transcript import Transcript
from tests.engines import tokenizer
from tests.paths import CHECKPOINTS
from tests.server.harness import wait_until
from tests.server.scripted import ScriptedEngine


def scripted(template=None):
    engine = ScriptedEngine(ChatTokenizer(DEMO_FOLDER, template) if template else tokenizer())
    engine.location = DEMO_FOLDER
    return engine


@pytest.fixture
def serve(tmp_path):
    """Starts a server. Its `stop` leaves a running answer to the next."""
    running = []

    def start(engine=None, **options):
        engine = engine or scripted()
        stores = Stores(engine, ServerOptions("demo", data_folder=tmp_path, **options))
        stores.start()

        def stop():
            running.remove(stop)
            stores.service.stop()
            stores.close()

        running.append(stop)
        return SimpleNamespace(engine=engine, chats=stores.chats, stop=stop)

    yield start
    for stop in running[:]:
        stop()


@pytest.fixture
def loads(monkeypatch):
    engines = []

    @contextmanager
    def load(launch):
        engines.append(scripted())
        engines[-1].output, engines[-1].launch = "Here.", launch
        yield engines[-1]

    monkeypatch.setattr(Launch, "load", load)
    return engines


@pytest.fixture
def chat(tmp_path, monkeypatch, caplog, loads):
    """Runs the command. `lines` may be a generator, which then acts between the messages."""

    def run(lines, *arguments):
        def read(prompt):
            if (line := next(remaining, None)) is None:
                raise EOFError
            return line

        remaining = iter(lines)
        monkeypatch.setattr("mlxglm.cli.commands.chat.read_lines", read)
        return CliRunner().invoke(app, ["chat", *arguments, "--data-dir", str(tmp_path)], catch_exceptions=False)

    caplog.set_level(logging.INFO, "mlxglm")
    monkeypatch.setattr("mlxglm.cli.commands.chat.exit_on_stop_signals", lambda: None)  # They are pytest's.
    return run


@pytest.fixture
def store(tmp_path):
    with open_conversations(tmp_path, tmp_path) as store:
        store.add(Conversation(id="abc123", turns=[Turn(id="t", question="One", answer="1", state="done")]))
        yield store


def ask_elsewhere(server, question):
    with server.chats.store.editing("abc123") as conversation:
        conversation.add(turn := Turn(parent=conversation.shown()[-1].id, question=question))
        server.chats.answer(conversation, turn)


def test_a_piped_chat_uses_the_server_and_leaves_nothing(serve, chat, loads, caplog, monkeypatch):
    engine = scripted()
    engine.plan = SimpleNamespace(**vars(engine.plan) | {"settings": replace(engine.plan.settings, skip_below=0.1)})
    server = serve(engine, max_tokens=50, sampling={"top_k": 7})
    monkeypatch.setenv("MLXGLM_MODEL", "not-there")
    result = chat(["Hello!", "/new", "Again"], "--ctx", "99", "--mtp", "auto", "--temp", "0.5", "--min-p", "0.2")
    assert (result.stdout, loads, server.chats.store.summaries()) == ("Hi.\nHi.\n", [], [])
    asked = engine.jobs[0].asked
    assert (asked.sampling.temperature, asked.sampling.min_p, asked.sampling.top_k, asked.max_tokens) == (
        0.5,
        0.2,
        7,
        50,
    )
    assert caplog.text.count("Using the running server") == 1
    assert "no effect: --context-length, --mtp.\n" in caplog.text
    assert "skips uncached experts below 0.1" in caplog.text


@pytest.mark.parametrize("arguments", [["demo", "--no-disk-cache"], [str(CHECKPOINTS["mini-row"])]])
def test_another_model_or_no_disk_cache_loads_here(serve, chat, loads, arguments):
    server = serve()
    assert (chat(["Hello!"], *arguments).stdout, len(loads), server.engine.jobs) == ("Here.\n", 1, [])


def test_the_servers_template_is_used(serve, chat, tmp_path):
    (template := tmp_path / "t.jinja").write_text("Q: {{ messages[-1].content }} A:")
    server = serve(scripted(template))
    chat(["Hello!"])
    assert server.engine.jobs[0].prompt == "Q: Hello! A:"


@pytest.mark.parametrize("words", ["--resume", "demo --resume", "--resume demo", "--resume ab", "demo --resume abc1"])
def test_turns_from_elsewhere_are_shown_before_the_next_message(serve, chat, store, words):
    def lines():
        ask_elsewhere(server, "Two")
        yield "Three"
        ask_elsewhere(server, "Four")
        yield "/retry"

    server = serve()
    result = chat(lines(), *words.split())
    assert result.stderr.index("> Two") < result.stderr.index("> Four") < result.stderr.index("/retry again")
    assert [turn.question for turn in store.load("abc123").shown()] == ["One", "Two", "Three", "Four"]
    assert "Two<|assistant|><think></think>Hi.<|user|>Three" in server.engine.jobs[1].prompt


def test_it_waits_for_a_server_that_stopped_and_doubles_nothing(serve, chat, store, loads, monkeypatch):
    def extend(transcript, whole):
        extend_to(transcript, whole)
        if whole.content == "1, 2" and not notes:
            first.stop()

    def note(transcript, text):
        notes.append(text)
        if len(notes) == 1:
            second.output = None
            serve(second)
        else:
            (job := second.next_job()).say(", 3")
            job.finish()

    first, second, notes, extend_to = serve(), scripted(), [], Transcript.extend_to
    first.engine.output = None
    ask_elsewhere(first, "Count")
    first.engine.next_job().say("1, 2")
    monkeypatch.setattr(Transcript, "extend_to", extend)
    monkeypatch.setattr(Transcript, "note", note)
    assert chat([], "--resume").stdout == "1, 2, 3\n"
    assert (notes, loads) == ([open_chat._SERVER_GONE, open_chat._GOING_ON], [])
    assert store.load("abc123").turns[-1].answer == "1, 2, 3"


def test_with_no_server_left_the_next_message_loads_the_model(serve, chat, store, loads, caplog):
    def lines():
        yield "Two"
        server.stop()
        yield "/think off"
        assert not loads
        yield "Three"
        yield "Four"

    server = serve()
    assert (chat(lines(), "--resume").stdout, len(loads)) == ("Hi.\nHere.\nHere.\n", 1)
    assert caplog.text.count("loads the model itself") == 1


def test_a_conversation_that_was_deleted_elsewhere_stays_deleted(serve, chat, store):
    def lines():
        store.delete("abc123")
        yield "Two"

    server = serve()
    assert "deleted elsewhere" in chat(lines(), "--resume").stderr
    assert (server.engine.jobs, store.summaries()) == ([], [])


def test_an_imported_conversation_loads_nothing_that_it_names(chat, store, loads, tmp_path, monkeypatch):
    monkeypatch.setenv("MLXGLM_MODEL", "demo")
    with store.editing("abc123") as each:
        each.is_imported, each.model, each.chat_template = True, str(CHECKPOINTS["mini-row"]), "/nowhere.jinja"
    for _ in range(2):
        chat(["Two"], "--resume")
        assert (loads[-1].launch.location, loads[-1].launch.tokenizer.template_file) == (DEMO_FOLDER, None)


def test_the_page_does_not_make_an_imported_template_trusted(serve, store):
    with store.editing("abc123") as each:
        each.is_imported, each.chat_template = True, "/nowhere.jinja"
    ask_elsewhere(serve(), "Two")
    wait_until(lambda: not store.load("abc123").running)
    assert (store.load("abc123").is_imported, store.load("abc123").chat_template) == (False, None)


def test_a_gguf_in_the_hubs_cache_is_announced_by_a_name_that_finds_it(tmp_path):
    for number, part in enumerate(sorted(CHECKPOINTS["mini-gguf"].rglob("*.gguf"))):
        (blob := tmp_path / f"blob{number}").write_bytes(part.read_bytes())
        (tmp_path / part.name).symlink_to(blob)
    engine = scripted()
    engine.location = locate(str(tmp_path / part.name))
    assert locate(ServedModel.of(engine, "mini").location) == engine.location
