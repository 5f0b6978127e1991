"""`mlxglm chats`."""

import json

import pytest
from typer.testing import CliRunner

from mlxglm.chat import Reply
from mlxglm.cli import app
from mlxglm.errors import MlxglmError
from mlxglm.replies import conversation_store
from mlxglm.replies.conversations import Attachment, Conversation, Turn
from mlxglm.replies.generations import Generation, Step
from mlxglm.replies.opening import open_conversations
from tests.paths import FIXTURES

EXPORT = FIXTURES / "chats-export-1.json"
FIRST, SECOND = (each["id"] for each in json.loads(EXPORT.read_text())["conversations"])


@pytest.fixture
def chats(tmp_path):
    def run(*arguments):
        arguments = ["chats", *map(str, arguments), "--data-dir", str(tmp_path), "--cache-dir", str(tmp_path)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


@pytest.fixture
def store(tmp_path):
    with open_conversations(tmp_path, tmp_path) as store:
        yield store


def changed(tmp_path, change):
    change(file := json.loads(EXPORT.read_text()))
    (path := tmp_path / "changed.json").write_text(json.dumps(file))
    return path


def test_reading_writes_nothing(chats, tmp_path):
    assert (chats("list"), chats("list", "--json"), json.loads(chats("export"))["conversations"]) == ("", "[]\n", [])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_export_comes_back_whole_and_only_once(chats, tmp_path, encoding):
    text = json.dumps(json.loads(EXPORT.read_text()), indent=1, ensure_ascii=False)
    (path := tmp_path / "a.json").write_text(text, encoding, newline="\r\n")
    assert chats("import", path).startswith("Imported: 2.")
    assert chats("import", EXPORT).endswith("Already there: 2.\n")
    assert json.loads(chats("export")) == json.loads(EXPORT.read_text())
    assert [each["id"] for each in json.loads(chats("export", SECOND[:4]))["conversations"]] == [SECOND]


def test_a_different_conversation_with_a_taken_id_becomes_one_copy(chats, store):
    chats("import", EXPORT)
    with store.editing(FIRST) as conversation:
        conversation.turns[0].answer = "Mine"
    with store.editing(SECOND) as conversation:
        conversation.turns[0].is_unread ^= True
    assert "same id: 1. Already there: 1." in chats("import", EXPORT)
    assert "same id: 0. Already there: 2." in chats("import", EXPORT)
    assert (len(store.summaries()), store.load(FIRST).turns[0].answer) == (3, "Mine")


def test_a_file_cannot_point_at_a_generation_or_vouch_for_itself(chats, store, tmp_path):
    def change(file):
        file["conversations"][0].update(is_imported=False)
        file["conversations"][0]["turns"][0].update(state="running", generation="resp_1")

    chats("import", changed(tmp_path, change))
    conversation = store.load(FIRST)
    assert (conversation.is_imported, conversation.running, conversation.turns[0].generation) == (True, None, None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file.update(version=2), "Upgrade"),
        (lambda file: file.pop("kind"), "not from `mlxglm chats export`"),
        (lambda file: file.update(conversations={}), "no list"),
        (lambda file: file["conversations"][1].pop("id"), 'conversation 2: .* "id"'),
        (lambda file: file["conversations"][1].update(id="../a"), "conversation 2: id"),
        (lambda file: file["conversations"][1]["turns"][0].update(Answer="a"), r"turns\.0\.Answer"),
        (lambda file: file["conversations"][1]["turns"][0].update(parent="gone"), "after its parent"),
        (lambda file: file["conversations"][1].update(system="a" * 9000), "A conversation may have"),
    ],
)
def test_one_fault_imports_nothing(chats, store, tmp_path, monkeypatch, change, words):
    monkeypatch.setattr(conversation_store, "MAX_CONVERSATION_BYTES", 8000)
    with pytest.raises(MlxglmError, match=f"{words}.*Nothing was imported"):
        chats("import", changed(tmp_path, change))
    assert store.summaries() == []


@pytest.mark.parametrize(
    "damage",
    [
        "substr(document, 2)",
        "replace(document, 'turns\":[', 'turns\":[1,')",
        "x'ff'",
        "CAST(x'ff' AS TEXT)",
        "replace(document, 'turns', 'tupns')",
    ],
)
def test_a_damaged_conversation_holds_up_no_other_and_can_be_restored_and_deleted(chats, store, tmp_path, damage):
    chats("import", EXPORT)
    with store.database.writing() as sql:
        sql.execute(f"UPDATE conversations SET document = {damage} WHERE id = ?", [SECOND])
    found = json.loads(chats("search", "TAPIR", "--json"))
    assert [(each["id"], "is damaged" in each["excerpt"]) for each in found] == [(FIRST, False), (SECOND, True)]
    export = CliRunner().invoke(app, ["chats", "export", "--data-dir", str(tmp_path), "--cache-dir", str(tmp_path)])
    assert [each["id"] for each in json.loads(export.stdout)["conversations"]] == [FIRST]
    assert SECOND in str(export.exception)
    assert "same id: 1. Already there: 1." in chats("import", EXPORT)
    chats("delete", SECOND)
    assert len(json.loads(chats("export"))["conversations"]) == 2


def test_a_running_answer_is_there_as_far_as_it_came(chats, store):
    store.add(Conversation(id="a", turns=[Turn(question="Count", answer="1", state="running", generation="g")]))
    generation = Generation("g", "", 5, conversation="a", steps=(Step(reply=Reply(content=", 2")),))
    store.generations.put(generation, runs_here=False)
    (turn,) = json.loads(chats("export"))["conversations"][0]["turns"]
    assert (turn["answer"], turn["state"], "generation" in turn) == ("1, 2", "stopped", False)
    assert chats("show", "a").endswith("> Count\n\n1, 2\n\n[The answer has not ended.]\n")
    assert "[answering]" in chats("list")
    chats("delete", "a")
    assert (store.summaries(), store.generations.ids()) == ([], [])


def test_list_search_and_show(chats):
    chats("import", EXPORT)
    assert [line[:8] for line in chats("list").splitlines()] == [FIRST[:8], SECOND[:8]]
    assert chats("search", "TAPIR", "café") == chats("list", "--search", "TAPIR café")
    assert [each["id"] for each in json.loads(chats("search", "TAPIR", "café", "--json"))] == [FIRST]
    assert chats("search", "tapir", "zebra") == ""
    assert "> [File notes.txt]\n  Hello!\n\n<think>" in (shown := chats("show", FIRST[:3]))
    assert "all 2 versions" in shown and "cut at the token limit" in shown


def test_an_id_is_whole_or_a_unique_start(chats, store):
    for key in ("ab", "abcdefgh1", "abcdefgh2"):
        store.add(Conversation(id=key, title=key))
    assert {line.split()[0] for line in chats("list").splitlines()} == {"ab", "abcdefgh1", "abcdefgh2"}
    for start, words in (
        ("a", "Several"),
        ("abc", "Several"),
        ("", "no conv"),
        ("%", "no conv"),
        ("\udce9", "no conv"),
    ):
        with pytest.raises(MlxglmError, match=words):
            chats("delete", start)
    chats("delete", "ab")
    assert len(store.summaries()) == 2


@pytest.mark.parametrize("command", ["list", "list --json", "search title", "show a", "export", "delete a"])
def test_stored_text_is_printed_without_control_characters(chats, store, command):
    evil = "\x1b]0;title\x07\x9b2J\r\x7f"
    turn = Turn(question=evil, answer=evil, reasoning=evil, problem=evil, state="failed")
    turn.files = [Attachment(name=evil, text=evil)]
    store.add(Conversation(id="a", title=evil, system=evil, turns=[turn]))
    printed = chats(*command.split())
    assert "title" in printed and printed.replace("\n", "").isprintable()
