"""Stored and background responses, as the OpenAI SDK uses them."""

import json
import threading
from contextlib import contextmanager

import openai
import pytest
from pydantic import TypeAdapter

from mlxglm.api.paths import prompt_of
from mlxglm.api.responses import Response
from mlxglm.api.usage import Usage
from mlxglm.engine.outputs import Outcome, Progress
from mlxglm.errors import RequestError
from mlxglm.replies.store import GenerationStore
from mlxglm.server import respond
from mlxglm.server.responses import intake
from tests.server.harness import ADD_FOR, RESPONSES, running_server, wait_until
from tests.server.scripted import ScriptedEngine
from tests.server.stored import bytes_under, read_until, served
from tests.server.test_requests import CONVERSATION

TOOLS = [{**ADD_FOR[RESPONSES], "strict": False}]
CALL = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
EVENTS = TypeAdapter(list[openai.types.responses.ResponseStreamEvent])


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def shared_server(tokenizer, cache_dir):
    with served(tokenizer, cache_dir) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.engine.reset()
    return shared_server


def test_a_response_is_stored_unless_it_says_otherwise(server, cache_dir):
    kept = server.ask("Remember the walrus.", metadata={"title": "é"})
    private = server.ask("Forget the narwhal.", store=False)
    assert (kept.store, private.store) == (True, False)
    assert server.api.retrieve(kept.id) == kept
    with pytest.raises(openai.NotFoundError):
        server.api.retrieve(private.id)
    assert b"walrus" in bytes_under(cache_dir)
    assert b"narwhal" not in bytes_under(cache_dir)


@pytest.mark.parametrize("background", [False, True])
def test_a_stream_can_be_had_again_from_any_event(server, background):
    server.engine.output = f"Hm 🙂</think>Wait.{CALL}"
    fields = {"tools": TOOLS, "reasoning": {"effort": "low"}, "background": background}
    events = server.client.ask(RESPONSES, stream=True, **fields).events
    EVENTS.validate_python(events)
    opening = [(event["type"], event["response"]["status"]) for event in events[:-1] if "response" in event]
    queued = [("response.created", "queued"), ("response.queued", "queued")]
    assert opening[:-1] == (queued if background else [("response.created", "in_progress")])
    assert opening[-1] == ("response.in_progress", "in_progress")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert server.client.get(f"{RESPONSES}/{response['id']}").json == response
    for after in range(-1, len(events) + 1):
        assert server.events(response["id"], after) == events[after + 1 :]


def test_a_long_reply_is_stored_and_replayed_whole(server):
    text = "🙂 word" * 300
    response = server.ask(output=text)
    assert response.usage.output_tokens > 600
    assert response.output_text == "".join(event.get("delta", "") for event in server.events(response.id)) == text


def test_a_background_response_is_created_queued_however_soon_it_runs(server):
    created = server.api.create(model="any", input="Hello!", background=True)  # The script answers at once.
    assert (created.status, created.output) == ("queued", [])
    assert server.api.retrieve(created.id).output_text == "Hi."


def test_a_background_reply_outlives_its_client_and_has_many_followers(server):
    server.engine.output = None
    with server.api.create(model="any", input="Hello!", background=True, stream=True) as stream:
        response_id = next(stream).response.id
    job = server.engine.next_job()
    assert server.api.retrieve(response_id).status == "queued"
    job.apply(Outcome(Progress(0.5, 9.0, 2)))
    wait_until(lambda: server.api.retrieve(response_id).status == "in_progress")
    with (
        server.api.retrieve(response_id, stream=True, starting_after=1) as raw,
        server.api.stream(response_id=response_id, starting_after=3) as helper,
    ):
        job.say("One, two")
        wait_until(lambda: server.api.retrieve(response_id).output_text == "One, two")
        job.finish()
        assert [event.to_dict() for event in raw] == server.events(response_id)[2:]
        assert next(iter(helper)).sequence_number == 4
        assert helper.get_final_response().output_text == "One, two"


@contextmanager
def stalled_writes(monkeypatch):
    """Holds up the store's writes inside the block. Gives an event that is set once one is waiting."""
    waiting, released, update = threading.Event(), threading.Event(), GenerationStore.save

    def slow_update(*arguments):
        waiting.set()
        released.wait(60)
        return update(*arguments)

    monkeypatch.setattr(GenerationStore, "save", slow_update)
    try:
        yield waiting
    finally:
        released.set()


def test_keep_alives_carry_progress_that_came_before_the_start_was_stored_and_repeat_no_event(server, monkeypatch):
    monkeypatch.setattr(respond, "KEEP_ALIVE_SECONDS", 0.01)
    response_id, job = server.begin()
    with server.client.open("GET", f"{RESPONSES}/{response_id}?stream=true&starting_after=1") as connection:
        lines = filter(bytes.strip, iter(connection.getresponse().readline, b""))
        with stalled_writes(monkeypatch):
            job.apply(Outcome(Progress(0.5, 9.0, 2)))
            assert any(line.startswith(b": progress") for line in lines)
        assert any(line.startswith(b'data: {"type": "response.in_progress"') for line in lines)
        assert [next(lines)[:10] for _ in range(4)][1:] == [b": progress"] * 3
    job.finish()


def test_no_event_is_sent_before_it_is_stored(server, monkeypatch):
    response_id, job = server.begin("A")
    monkeypatch.setattr(respond, "KEEP_ALIVE_SECONDS", 0.01)
    with server.client.open("GET", f"{RESPONSES}/{response_id}?stream=true") as connection:
        lines = filter(bytes.strip, iter(connection.getresponse().readline, b""))
        assert any(b'"delta": "A"' in line for line in lines)
        with stalled_writes(monkeypatch) as waiting:
            job.say("B")
            assert waiting.wait(60)
            assert server.client.get("/health").status == 200
            quiet = [next(lines) for _ in range(10)]
        assert set(quiet) == {b": keep-alive\n"}
        assert any(b'"delta": "B"' in line for line in lines)
    job.finish()


def test_cancelling_keeps_the_text_so_far_and_ends_every_stream(server):
    response_id, job = server.begin("Half")
    with server.api.retrieve(response_id, stream=True) as stream:
        cancelled = server.api.cancel(response_id)
        events = [event.to_dict() for event in stream]
    assert (cancelled.status, cancelled.output_text, cancelled.output[0].status) == ("cancelled", "Half", "incomplete")
    assert job.finish_reason == "cancelled"
    assert EVENTS.validate_python(events)[-1].response.status == "cancelled"
    assert server.api.cancel(response_id) == cancelled
    server.ask("Go on.", previous_response_id=response_id)
    assert "Half<|user|>Go on." in server.engine.jobs[-1].prompt


def test_only_a_background_response_can_be_cancelled_and_a_finished_one_stays(server):
    with pytest.raises(openai.BadRequestError, match="background"):
        server.api.cancel(server.ask().id)
    finished = server.ended(server.ask(background=True).id)
    assert server.api.cancel(finished.id) == finished


def test_a_foreground_reply_whose_client_leaves_is_recorded_as_cancelled(server):
    server.engine.output = None
    with server.api.create(model="any", input="Hello!", stream=True) as stream:
        response_id = next(stream).response.id
        (job := server.engine.next_job()).say("A")
        read_until(stream, lambda event: event.type == "response.output_text.delta")
    response = server.ended(response_id)
    assert (response.status, response.output_text, job.finish_reason) == ("cancelled", "A", "cancelled")


def test_a_failed_background_reply_keeps_its_reason(server):
    response_id, job = server.begin("Par")
    job.finish("error", RequestError("Bad schema."))
    response = server.ended(response_id)
    assert (response.status, response.error.message, response.output_text) == ("failed", "Bad schema.", "Par")
    assert server.events(response_id)[-1]["type"] == "response.failed"


def test_deleting_stops_the_reply_and_removes_its_text_from_the_files(server, cache_dir):
    response_id, job = server.begin("Q", input="The platypus.", instructions="The echidna.")
    assert b"platypus" in bytes_under(cache_dir)
    answer = server.api.with_raw_response.delete(response_id)
    assert json.loads(answer.text) == {"id": response_id, "object": "response", "deleted": True}
    assert not any(word in bytes_under(cache_dir) for word in (b"platypus", b"echidna"))
    for method in (server.api.retrieve, server.api.delete, server.api.cancel, server.api.input_items.list):
        with pytest.raises(openai.NotFoundError, match=response_id):
            method(response_id)
    wait_until(lambda: job.finish_reason == "cancelled")


def test_a_stored_conversation_gives_the_prompt_that_sending_it_would(server, tokenizer):
    body = {**CONVERSATION[RESPONSES], "tools": TOOLS}
    first = server.ask(output=f"Why.</think>So.{CALL}", **body)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": ["4", "5"]}
    items = [*body["input"], *(item.to_dict() for item in first.output), result]
    expected = prompt_of({**body, "input": items}, tokenizer, thinking=False)

    second = server.ask(**{**body, "input": [result]}, previous_response_id=first.id)
    assert (server.engine.jobs[-1].request.prompt, second.previous_response_id) == (expected, first.id)
    listed = list(server.api.input_items.list(second.id, order="asc", limit=2))
    server.ask(**{**body, "input": [{"type": "item_reference", "id": item.id} for item in listed]})
    assert server.engine.jobs[-1].request.prompt == expected
    server.ask(**{**body, "input": [{"id": item.id} for item in listed]}, store=False)
    assert server.engine.jobs[-1].request.prompt == expected


def test_instructions_are_not_inherited(server):
    first = server.ask("One.", instructions="Be brief.")
    server.ask("Two.", previous_response_id=first.id, store=False)
    assert server.engine.jobs[-1].prompt.startswith("[gMASK]<sop><|user|>One.<|assistant|><think></think>Hi.<|user|>")


def test_input_items_are_paged_and_have_the_shapes_of_the_sdk(server):
    first = server.ask(CONVERSATION[RESPONSES]["input"])
    again = [{"type": "item_reference", "id": first.output[0].id}, {"role": "user", "content": "More.", "id": "mine"}]
    second = server.ask(again, previous_response_id=first.id)
    path = f"{RESPONSES}/{second.id}/input_items"
    page = server.client.get(path).json
    ids = [item.id for item in TypeAdapter(openai.types.responses.ResponseItemList).validate_python(page).data]
    assert (len(set(ids)), ids[0], ids[2], page["has_more"]) == (8, "mine", first.output[0].id, False)
    assert [item.id for item in server.api.input_items.list(second.id, limit=3)] == ids
    for query in ("limit=0", "limit=101", "limit=x", "order=up", "after=msg_1"):
        answer = server.client.get(f"{path}?{query}")
        assert (answer.status, answer.json["error"]["param"]) == (400, query.partition("=")[0])


def test_a_conversation_with_a_deleted_turn_fails_clearly(server):
    first = server.ask("One.")
    second = server.ask("Two.", previous_response_id=first.id)
    server.api.delete(first.id)
    for previous, words in ((first.id, "not found"), (second.id, f"continues '{first.id}'")):
        with pytest.raises(openai.BadRequestError, match="whole conversation") as caught:
            server.ask(previous_response_id=previous)
        assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")
        assert words in caught.value.body["message"]
    with pytest.raises(openai.NotFoundError, match=first.output[0].id):
        server.ask([{"type": "item_reference", "id": first.output[0].id}])
    assert server.api.retrieve(second.id) == second
    assert [item.content[0].text for item in server.api.input_items.list(second.id)] == ["Two."]


def test_requests_that_cannot_be_served_name_their_field(server):
    running, job = server.begin()
    for fields, status, param in (
        ({"previous_response_id": running}, 400, "previous_response_id"),
        ({"previous_response_id": "\ud83d"}, 400, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "\ud83d"}]}, 404, "input[0]"),
        ({"background": True, "store": False}, 400, "store"),
        ({"background": "yes"}, 400, "background"),
    ):
        answer = server.client.ask(RESPONSES, **fields)
        assert (answer.status, answer.json["error"]["param"]) == (status, param)
    for query in ("stream=maybe", "starting_after=1.5", "starting_after=-2"):
        assert server.client.get(f"{RESPONSES}/{running}?{query}").json["error"]["param"] == query.partition("=")[0]
    assert server.client.send("POST", f"{RESPONSES}/compact").status == 404
    assert server.engine.jobs == [job]
    job.finish()


def test_images_are_not_stored_and_too_much_text_is_not_either(server, cache_dir, monkeypatch):
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "AAAA" * 100_000}
    monkeypatch.setattr(intake, "MAX_STORED_BYTES", 10_000)
    assert server.ask([{"role": "user", "content": [image]}]).store
    assert b"AAAA" not in bytes_under(cache_dir)
    unread = [{"type": "reasoning", "summary": [{"text": "x" * 10_000}]}, {"role": "user", "content": "Hello!"}]
    assert server.ask(unread).store is False
    with pytest.raises(openai.BadRequestError, match="Send less"):
        server.ask(unread, background=True)


def test_without_a_server_nothing_is_stored_and_nothing_can_be_continued():
    assert Response({"input": "Hello!", "store": True}, "demo").whole(Usage(1, 0, 1))["store"] is False
    for fields in ({"background": True}, {"previous_response_id": "resp_1"}, {"input": [{"id": "msg_1"}]}):
        with pytest.raises(RequestError, match="mlxglm serve"):
            Response({"input": "Hello!", **fields}, "demo")


def test_the_routes_need_the_key_and_cors_allows_delete(tokenizer):
    options = {"allowed_origins": ("https://app.example",), "api_key": "sesame"}
    with running_server(ScriptedEngine(tokenizer), tokenizer, **options) as client:
        preflight = client.send("OPTIONS", f"{RESPONSES}/resp_1", headers={"Origin": "https://app.example"})
        assert [client.send(method, f"{RESPONSES}/resp_1").status for method in ("GET", "DELETE")] == [401, 401]
    assert "DELETE" in preflight.headers["Access-Control-Allow-Methods"]


def test_both_ways_of_continuing_hit_the_prompt_cache(demo):
    api = demo.openai().responses
    first = api.create(model="any", input="My name is Ada.")
    question = {"role": "user", "content": "What is my name?"}
    references = [
        {"type": "item_reference", "id": item.id} for item in (*api.input_items.list(first.id), *first.output)
    ]
    chained = api.create(model="any", input=[question], previous_response_id=first.id)
    referring = api.create(model="any", input=[*references, {"role": "user", "content": "Hello!"}])
    assert "Ada" in chained.output_text
    for response in (chained, referring):
        assert response.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
