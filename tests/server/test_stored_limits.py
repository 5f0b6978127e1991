"""The store's files, its limits, faults of its disk, and the `cache` commands."""

import random
import re
import sqlite3
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from mlxglm.chat.parser import Reply
from mlxglm.cli import app
from mlxglm.errors import MlxglmError
from mlxglm.replies import database, service
from mlxglm.replies.database import database_path
from mlxglm.replies.generations import Ending, Generation, Step
from mlxglm.server import run
from mlxglm.server.responses import store
from mlxglm.server.responses.store import StoredResponse
from tests.server.harness import RESPONSES, wait_until
from tests.server.stored import bytes_under, response_store, served

DAY = 24 * 3600


def cache(*arguments):
    return CliRunner().invoke(app, ["cache", *map(str, arguments)], catch_exceptions=False).stdout


def record(number, text="", *, days_old=0, previous=None, ended=True):
    head = {
        "id": f"resp_{number:024x}",
        "previous_response_id": previous and id_of(previous),
        "created_at": int(time.time() - days_old * DAY),
        "model": "demo",
        "background": False,
    }
    items = [{"id": "mine", "type": "message", "role": "user", "content": text}]
    steps, ending = ((Step(None, Reply(content="Hi."), "stop", "last"),), Ending("finished")) if ended else ((), None)
    return StoredResponse(head, items), Generation(head["id"], "", 0, steps=steps, ending=ending)


def id_of(record):
    return record[0].id


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def connections(monkeypatch):
    """The server's connections to the disk."""
    opened, connect = [], database.connect
    monkeypatch.setattr(database, "connect", lambda path: opened.append(connect(path)) or opened[-1])
    return opened


def test_the_database_appears_with_the_first_stored_response_and_are_the_user_s_alone(tokenizer, tmp_path):
    with served(tokenizer, tmp_path / "data") as server:
        assert not server.has(server.ask(store=False).id)
        assert [path.suffix for path in tmp_path.rglob("*.*")] == [".lock"]
        server.ask()
        modes = {path.name: path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")}
    assert {"replies.sqlite", "replies.sqlite-wal", "replies.sqlite-shm"} < modes.keys()
    assert set(modes.values()) == {0}


def test_no_disk_cache_gives_the_server_no_folder(tmp_path, monkeypatch):
    folders = []
    monkeypatch.setattr(run, "serve", lambda load, options: folders.append(options.data_folder))
    for flags in ([], ["--no-disk-cache"]):
        CliRunner().invoke(app, ["serve", "demo", "--data-dir", str(tmp_path), *flags], catch_exceptions=False)
    assert folders == [tmp_path, None]


def test_a_chain_takes_room_for_each_turn_once(tokenizer, tmp_path):
    with served(tokenizer, tmp_path) as server:
        response = server.ask("The axolotl.")
        for _ in range(5):
            response = server.ask(previous_response_id=response.id)
    assert bytes_under(tmp_path).count(b"axolotl") == 1


def test_responses_expire_but_not_while_a_later_one_continues_them(tmp_path):
    old, start = record(1, "The quagga.", days_old=31), record(2, days_old=90)
    records = [old, record(3, days_old=31, previous=old), start, record(4, days_old=29, previous=start)]
    with response_store(tmp_path) as kept:
        for each in records:
            kept.insert(*each)
        kept.prune()
        assert [kept.generations.load(id_of(each)) for each in records] == [None, None, records[2][1], records[3][1]]
        assert b"quagga" not in bytes_under(tmp_path)


@pytest.mark.parametrize("limit", ["MAX_DISK_BYTES", "MAX_MEMORY_BYTES"])
def test_the_oldest_finished_responses_make_room(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(store, limit, 500_000)
    records = [record(i, "x" * 50_000, ended=i > 0) for i in range(20)]
    with response_store(tmp_path if limit == "MAX_DISK_BYTES" else None) as kept:
        for each in records:
            kept.insert(*each)
            kept.prune()
        left = [i for i, each in enumerate(records) if kept.load(id_of(each))]
    assert left == [0, *range(left[1], 20)]
    assert 6 <= len(left) < 10
    assert size_of(tmp_path) <= 500_000 + 20 * 4096  # with the first page of each table and index


def test_no_copy_of_deleted_text_stays_in_the_file(tmp_path, connections):
    rng, live, deleted = random.Random(7), [], set()  # With this seed, SQLite 3.40 leaves a copy behind.

    def residue():
        return {int(number) for number in re.findall(rb"<(\d+)>", bytes_under(tmp_path))} & deleted

    with response_store(tmp_path) as kept:
        for number in range(300):
            kept.insert(*record(number, f"<{number}>" * rng.randrange(1, 200)))
            connections[0].execute("PRAGMA synchronous = OFF")  # for speed
            live.append(number)
            if rng.random() < 0.6:
                deleted.add(gone := live.pop(rng.randrange(len(live))))
                kept.delete(id_of(record(gone)))
        kept.generations.vacuum_if_idle()
        assert residue() == set()
        assert all(kept.load(id_of(record(number))) for number in live)


def test_a_full_disk_fails_no_reply_and_is_caught_up_with(tokenizer, tmp_path, connections, caplog, monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(service, "TEND_SECONDS", 0.02)
    text = "One" + " more" * 500
    with served(tokenizer, tmp_path) as server:
        running_id, job = server.begin("One")
        connections[0].execute("PRAGMA max_page_count = 1")  # It can now not grow.
        job.say(text.removeprefix("One"))
        wait_until(lambda: server.api.retrieve(running_id).output_text == text)
        later = server.ask("The " + "okapi " * 700, metadata={"padding": "x" * 20_000})
        assert server.ask(previous_response_id=later.id).status == "completed"
        assert b"okapi" not in bytes_under(tmp_path)
        assert caplog.text.count("disk is full") == 1
        connections[0].execute("PRAGMA max_page_count = 1000000")
        wait_until(lambda: b"okapi" in bytes_under(tmp_path))
    with served(tokenizer, tmp_path, output=".") as server:
        assert (server.api.retrieve(later.id), server.ended(running_id).output_text) == (later, text + ".")


def test_a_delete_that_cannot_reach_the_disk_says_so(tokenizer, tmp_path, connections):
    with served(tokenizer, tmp_path) as server:
        response = server.ask()
        connections[0].execute("PRAGMA query_only = ON")
        answer = server.client.send("DELETE", f"{RESPONSES}/{response.id}")
        assert (answer.status, "writable" in answer.json["error"]["message"]) == (500, True)
        assert server.api.retrieve(response.id) == response


def damage(path):
    path.parent.mkdir()
    path.write_bytes(b"not a database" * 1000)


def upgrade(path):
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("CREATE TABLE future (x); PRAGMA user_version = 2;")


def obstruct(path):
    path.parent.write_text("A file where the folder should be stops even root from writing.")


@pytest.mark.parametrize(
    ("spoil", "words"), [(damage, "away to start afresh"), (upgrade, "format 2"), (obstruct, "writable")]
)
def test_an_unusable_store_is_left_alone_and_memory_serves_instead(tokenizer, tmp_path, caplog, spoil, words):
    spoil(database_path(tmp_path))
    before = bytes_under(tmp_path)
    with served(tokenizer, tmp_path) as server:
        first = server.ended(server.ask(background=True).id)
        assert server.ask(previous_response_id=first.id).output_text == first.output_text == "Hi."
        server.api.delete(first.id)
        assert server.client.get(f"{RESPONSES}/{first.id}").status == (404 if spoil is obstruct else 500)
    assert (caplog.text.count(words), bytes_under(tmp_path)) == (1, before)


def test_moving_a_damaged_store_away_mends_it_under_a_running_server(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "TEND_SECONDS", 0.02)
    damage(path := database_path(tmp_path))
    with served(tokenizer, tmp_path) as server:
        old = server.ask("The tapir.")
        assert "damaged" in cache("list", "--data-dir", tmp_path)
        path.parent.rename(tmp_path / "aside")
        wait_until(lambda: b"tapir" in bytes_under(path.parent))
    with served(tokenizer, tmp_path) as server:
        assert server.has(old.id)


@pytest.mark.parametrize(("spoil", "words"), [(damage, "damaged"), (upgrade, "format 2")])
@pytest.mark.parametrize("kind", ["responses", "chats"])
def test_clear_spares_a_store_that_it_cannot_read(tmp_path, spoil, words, kind):
    spoil(database_path(tmp_path))
    before = bytes_under(tmp_path)
    assert words in cache("list", "--data-dir", tmp_path)
    with pytest.raises(MlxglmError, match=words):
        cache("clear", "--only", kind, "--yes", "--data-dir", tmp_path)
    assert bytes_under(tmp_path) == before


def test_cache_list_shows_responses_and_clear_deletes_what_it_is_told_to(tokenizer, tmp_path):
    where, prompts = ["--cache-dir", tmp_path, "--data-dir", tmp_path], tmp_path / "prompts-v1"
    with served(tokenizer, tmp_path) as server:
        server.ask("The tapir.")
        server.begin()
        assert "demo\n  stored responses: 2, of which unfinished: 1" in cache("list", *where)
    cache("clear", *where)
    cache("clear", "--only", "chats", "--yes", *where)
    assert "stored responses: 2" in cache("list", *where)
    prompts.mkdir()
    cache("clear", "--only", "responses", "--yes", *where)
    assert prompts.exists() and "stored responses" not in cache("list", *where)
    assert b"tapir" not in bytes_under(tmp_path)
    with pytest.raises(MlxglmError, match="prompts or responses"):
        cache("clear", "--only", "both", *where)
    with pytest.raises(MlxglmError, match="add --data-dir"):
        cache("clear", "--only", "chats", "--yes", "--cache-dir", tmp_path)
