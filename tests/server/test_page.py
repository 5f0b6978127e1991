"""The page at `/`, in headless Chromium."""

import pytest

from mlxglm.chat import render
from mlxglm.engine.outputs import Outcome, Progress, Stats
from mlxglm.errors import ReadError
from tests.chat.cases import user
from tests.server.browser import CHROMIUM, open_page
from tests.server.harness import running_server, wait_until
from tests.server.scripted import ScriptedEngine

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")

MARKUP = "<img src=x onerror=\"document.title='run'\"> & <b>bold</b>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with open_page(tmp_path_factory.mktemp("profile")) as page:
        yield page


def test_a_conversation_with_progress_gauges_and_stop(page, client, engine, tmp_path):
    engine.output = None
    page.visit(client.url)
    assert "tiny test model" in page.text("aside")
    assert "23.0 GiB of 25.0 GiB" in page.text("#gauges")
    assert page.run("document.querySelector('#memory-bar i').style.width") == "48%"

    page.click("#thinking")
    page.enter("#text", MARKUP)
    job = engine.next_job()
    job.say(f"They sent {MARKUP}</think>You wrote:\n{MARKUP}")
    wait_until(lambda: page.text(".content") == f"You wrote:\n{MARKUP}")
    assert (page.text(".user"), page.text(".reasoning")) == (MARKUP, f"They sent {MARKUP}")
    assert page.run("document.querySelectorAll('#log img, #log b').length") == 0

    engine.stats = Stats(
        generated_tokens=5, decode_seconds=2, expert_hits=3, expert_misses=1, expert_bytes_read=4 << 30
    )
    wait_until(lambda: page.text("#speed") == "2.5 tok/s")
    assert page.text("#hit-rate") == "75%"
    assert page.text("#disk-rate").endswith("iB/s")

    page.click("#stop")
    wait_until(lambda: job.finish_reason == "cancelled" and page.text("#log .note") == "Stopped.")
    page.click("#thinking")
    page.enter("#text", "Go on.")
    job = engine.next_job()
    assert job.prompt == render(
        [user(MARKUP), {"role": "assistant", "content": f"You wrote:\n{MARKUP}"}, user("Go on.")]
    )
    job.apply(Outcome(Progress(0.4, 600, 0)))
    wait_until(lambda: page.text("#prefill") == "Reading the prompt, 40%, 10 min left")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        page.screenshot(tmp_path / f"{scheme}.png")
        backgrounds.add(page.run("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    job.say("Done.")
    job.finish("length")
    wait_until(lambda: "(2 cached)" in page.text("#log .note"))
    assert page.text("#prefill") is None
    urls = [e["params"]["request"]["url"] for e in page.events if e["method"] == "Network.requestWillBeSent"]
    assert {url.startswith(client.url) for url in urls if not url.startswith("data:")} == {True}
    assert not [e for e in page.events if e["method"] in ("Runtime.exceptionThrown", "Log.entryAdded")]


def test_a_failed_turn_is_shown_and_can_be_sent_again(page, client, engine):
    engine.output = None
    page.visit(client.url)
    page.enter("#text", "Hello!")
    engine.next_job().finish("error", ReadError("Disk gone."))
    wait_until(lambda: page.text("#log .error") == "Disk gone.")
    page.click("#send")
    assert engine.next_job().prompt == render([user("Hello!")])

    page.click("#clear")
    wait_until(lambda: page.text("#send"))
    page.enter("#text", "New.")
    assert engine.next_job().prompt == render([user("New.")])


def test_the_page_asks_for_the_api_key_and_follows_the_thinking_flag(page, tokenizer):
    options = {"api_key": "sesame", "model_name": "glm", "thinking": True}
    with running_server(ScriptedEngine(tokenizer), tokenizer, **options) as client:
        page.visit(client.url)
        page.enter("#key", "wrong")
        wait_until(lambda: page.text("#wrong-key"))
        page.enter("#key", "sesame")
        wait_until(lambda: page.text("#gauges"))
        page.enter("#text", "Hello!")
        wait_until(lambda: page.text(".reasoning") == "Hi.")
        assert page.text("#key-form") is page.text("#demo-note") is None
