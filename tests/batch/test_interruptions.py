"""However a run ends, the next goes on from its last token."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mlxglm.batch.adapter import BatchAdapter
from mlxglm.batch.errors import BatchError
from mlxglm.batch.ids import ResultId
from mlxglm.batch.input import Line
from mlxglm.batch.journal import Journal
from mlxglm.batch.run import BatchRun
from mlxglm.engine.core import EngineCore
from mlxglm.engine.outputs import Outcome, Stats, Token
from mlxglm.engine.request import Request
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import MlxglmError, ReadError, StoreError
from mlxglm.replies.store import GenerationStore
from mlxglm.server.options import ServerOptions
from mlxglm.system.files import size_of
from tests.batch.files import CHAT, begin, request, sampled, short
from tests.cli.running import started
from tests.engines import WAIT_SECONDS, engine_of, run, tokenizer
from tests.paths import CHECKPOINTS, FIXTURES

# The command line, whose engine stands still once a reply has eight tokens.
STALLING = """
import signal, time
from mlxglm.cli import main
from mlxglm.engine.sequence import Sequence

apply = Sequence.apply
def stalling(sequence, outcome):
    apply(sequence, outcome)
    while len(sequence.log) >= 8 and not sequence.finished:
        time.sleep(0.01)
Sequence.apply = stalling
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def unfinished(files):
    with closing(Journal(files.output, "")) as journal:
        replies = [reply.resumed() for reply in journal.replies.values()]
    return [
        SimpleNamespace(
            requests=[replace(each, generated=(), scored=()) for each in choices],
            logs=[each.generated for each in choices],
            scores=[each.scored for each in choices],
        )
        for choices in replies
    ]


def tokens_kept(files):
    """Looks without the output's lock, so only after the run's first result, by when it has set its journal up."""
    return [len(log) for reply in unfinished(files) for log in reply.logs] if size_of(files.output) else []


def texts_if_uninterrupted(replies):
    with engine_of(mtp="off", kv_dtype="float16") as engine:
        ids = [[run(engine, each).ids for each in reply.requests] for reply in replies]
    special = set(tokenizer().vocabulary.special_ids.values())
    return [[tokenizer().decode(token for token in each if token not in special) for each in own] for own in ids]


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.slow), (signal.SIGKILL, -9)],
    ids=["int", "term", "kill"],
)
def test_a_signal_loses_no_token(files, number, code):
    files.write(short("early"), sampled("cut", 12, n=2), short("invalid", n=0), sampled("late", 12))
    command = [sys.executable, "-c", STALLING, *files.arguments()]
    with started(command, stdout=subprocess.PIPE) as process:
        deadline = time.monotonic() + WAIT_SECONDS
        while max(tokens_kept(files), default=0) < 8 or not files.output.read_bytes().endswith(b"\n"):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        with pytest.raises(BatchError, match="Another `mlxglm batch` is writing"):
            files.run()
        process.send_signal(number)
        stdout, stderr = process.communicate(timeout=WAIT_SECONDS)
    assert (process.returncode, stdout) == (code, "") and "Traceback" not in stderr
    assert ("Run it again to go on" in stderr) == (number != signal.SIGKILL)
    assert stat.S_IMODE(files.journal.stat().st_mode) == 0o600

    replies = [reply for reply in unfinished(files) if reply.requests[0].max_tokens == 12]
    kept = sum(len(log) for reply in replies for log in reply.logs)
    assert f"generated {36 - kept} tokens" in files.run()
    assert files.statuses() == {"early": 200, "cut": 200, "invalid": 400, "late": 200}
    cut = next(reply for reply in replies if len(reply.requests) == 2)
    assert [[choice["text"] for choice in files.responses()["cut"]["body"]["choices"]]] == texts_if_uninterrupted([cut])
    assert set(files.contents()) == {"in.jsonl", "out.jsonl"}


def stop_at_a_failed_read(files, monkeypatch, *flags):
    apply = Sequence.apply

    def failing(sequence, outcome):
        apply(sequence, Outcome(error=ReadError("The drive is gone.")) if len(sequence.log) >= 4 else outcome)

    with monkeypatch.context() as patch:
        patch.setattr(Sequence, "apply", failing)
        with pytest.raises(BatchError, match=r"line \d of .*in.jsonl: The drive is gone"):
            files.run(*flags)


def test_a_failed_read_stops_the_run_and_answers_nothing_wrongly(files, monkeypatch):
    files.write(short("early"), *(sampled(str(number), 6) for number in range(5)), short("invalid", n=0))
    stop_at_a_failed_read(files, monkeypatch)
    assert files.statuses() == {"early": 200}
    expected = texts_if_uninterrupted(unfinished(files))

    files.input.write_text(files.input.read_text().replace('"n": 0', '"n": 1'))  # It has no error line yet.
    files.run()
    texts = files.texts()
    assert len(texts) == 7 and expected and all(each in texts.values() for each in expected)


def test_unfinished_replies_survive_a_wrong_second_run(files, monkeypatch):
    asked = request("a", prompt=[5] * 20, temperature=2, ignore_eos=True)
    files.write(asked)
    stop_at_a_failed_read(files, monkeypatch, "--max-tokens", 6)
    before = unfinished(files)
    with pytest.raises(BatchError, match="journal holds replies from another model"):
        files.run(model=CHECKPOINTS["mini-row"])
    with pytest.raises(BatchError, match="the context is now 22"):
        files.run("--max-tokens", 6, "--ctx", 22)
    files.write(sampled("a", 9))
    stop_at_a_failed_read(files, monkeypatch, "--max-tokens", 6)
    assert unfinished(files)[:1] == before

    files.write(asked)
    log = files.run("--max-tokens", 1)
    assert "began under other flags (`--max-tokens 6 --thinking off`)" in log
    assert "1 of the unfinished replies cannot go on" in log
    assert list(files.texts().values()) == texts_if_uninterrupted(before)


def test_a_context_that_shrinks_during_the_load_cuts_no_reply_off(files, monkeypatch):
    files.write(request("a", prompt=[5] * 20, ignore_eos=True))
    stop_at_a_failed_read(files, monkeypatch, "--max-tokens", 6)
    init = BatchRun.__init__

    def expecting_less(run, ledger, adapter, plan, *others):
        init(run, ledger, adapter, replace(plan, context_length=128), *others)

    monkeypatch.setattr(BatchRun, "__init__", expecting_less)
    with pytest.raises(BatchError, match="the context is now 22"):
        files.run("--max-tokens", 6, "--ctx", 22)


def test_deleting_the_output_starts_again(files, monkeypatch):
    files.write(sampled("a", 6))
    stop_at_a_failed_read(files, monkeypatch)
    files.output.unlink()
    assert "generated 6 tokens" in files.run()


def test_an_engine_that_dies_stops_the_run(files, monkeypatch):
    files.write(*(short(str(number)) for number in range(9)))
    monkeypatch.setattr(EngineCore, "step", lambda core: 1 / 0)
    with pytest.raises(MlxglmError, match="The engine has stopped"):
        files.run()
    assert files.statuses() == {}


@pytest.mark.parametrize("full", ["output", "journal"])
def test_a_full_disk_stops_the_run_and_costs_no_finished_reply(files, monkeypatch, full):
    fsync, save, path = os.fsync, GenerationStore.save, getattr(files, full)

    def failing(descriptor):
        if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    def failing_at_the_end(store, generation):
        if full == "journal" and generation.ending:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return save(store, generation)

    files.write(request("a", CHAT, messages=[{"role": "user", "content": "What is 17 + 8?"}], temperature=0))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        patch.setattr(GenerationStore, "save", failing_at_the_end)
        with pytest.raises(
            BatchError if full == "output" else StoreError, match=f"Cannot (write|use) {path}: No space left"
        ):
            files.run()
    assert files.output.read_bytes() == b""
    if full == "output":  # The journal has the whole reply, with its stop token.
        monkeypatch.setattr(Sequence, "apply", lambda *_: 1 / 0)
    assert "1 to go on" in files.run()
    assert files.responses()["a"]["body"]["choices"][0]["message"]["content"] == "17 + 8 = 25."


def test_the_journal_holds_only_what_is_unfinished(tmp_path):
    ids, sizes = [ResultId(f"{number:024x}", "0" * 8, "0" * 8) for number in range(30)], []
    with closing(Journal(tmp_path / "out", "")) as written:
        lasting = begin(written, ids[0], Request([5] * 50))
        for number, passing in enumerate(ids[1:]):
            lasting.apply(Outcome(tokens=[Token(number, -0.5, ((1, -2.0),))]))
            begin(written, passing, Request([5] * 900)).apply(Outcome(tokens=[Token(9)]))
            written.flush()
            written.forget(passing.request)
            written.flush()
            sizes.append(written.path.stat().st_size)
            with closing(Journal(tmp_path / "out", "")) as read:
                (reply,) = read.replies.values()
            assert (reply.id, reply.resumed()[0].generated) == (ids[0], lasting.log)
    assert max(sizes) <= sizes[0] + 3 * 4096


def test_a_resumed_reply_counts_no_more_cached_tokens_than_its_prompt_has():
    sequence = Sequence(1, Request([5, 6], 4, generated=[Token(7)] * 3), 100, tokenizer())
    sequence.apply(Outcome(tokens=[Token(7)], stats=Stats(cached_tokens=4)))
    line = Line("a", "POST", "/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4})
    usage = BatchAdapter(tokenizer(), ServerOptions("demo")).answer(line, [sequence])["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (0, 2, 4)


def test_a_batch_of_format_1_goes_on(files):
    """The journal's replies start with tokens that the model would not choose."""
    shutil.copytree(FIXTURES / "batch-format-1", files.folder, dirs_exist_ok=True)
    first = files.output.read_bytes()
    log = files.run("--temp", 0)
    assert "1 answered, 2 to go on, 1 to start" in log and "WARNING" not in log
    assert files.output.read_bytes().startswith(first)
    bodies = {name: response["body"] for name, response in files.responses().items()}
    assert set(bodies) == {"answered", "choices", "message", "waiting"}
    ended, begun = (choice["message"]["content"] for choice in bodies["choices"]["choices"])
    assert (ended, begun) == ("No.", "7, 8, 9.")
    assert bodies["message"]["content"][0]["text"].startswith("Well")


def scored_lines():
    reply = "[gMASK]<sop><|user|>Hello!<|assistant|><think></think>Hello! How can I help you today?"
    fields = {"echo": True, "logprobs": 2, "temperature": 0}
    return [
        request("only", prompt=[[5, 6, 7], [8, 9]], max_tokens=0, **fields),
        request("cut", prompt=[reply, "[gMASK]<sop><|user|>Count to 9.<|assistant|><think></think>"], **fields),
    ]


def test_a_kill_loses_no_score(files):
    files.write(*scored_lines())
    with started([sys.executable, "-c", STALLING, *files.arguments()], stdout=subprocess.PIPE) as process:
        deadline = time.monotonic() + WAIT_SECONDS
        while max(tokens_kept(files), default=0) < 8 or len(unfinished(files)) > 1:  # The other has yet to leave it.
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        process.kill()
    (cut,) = unfinished(files)
    assert [len(scores) for scores in cut.scores] == [len(each.prompt) - 1 for each in cut.requests]
    files.run()
    resumed = files.responses()
    files.output.unlink()
    files.run()
    for name, response in files.responses().items():
        for whole, choice in zip(response["body"]["choices"], resumed[name]["body"]["choices"], strict=True):
            assert (choice["text"], choice["logprobs"]["tokens"]) == (whole["text"], whole["logprobs"]["tokens"])
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(whole["logprobs"]["token_logprobs"], abs=0.01)
    assert [len(choice["logprobs"]["tokens"]) for choice in resumed["only"]["body"]["choices"]] == [3, 2]
    assert resumed["cut"]["body"]["choices"][0]["logprobs"]["tokens"][-1] == "<|user|>"
