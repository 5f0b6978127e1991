import errno
import os
import sys
import threading

import pytest

from mlxglm.engine import runner
from mlxglm.engine.outputs import Progress, Token
from mlxglm.errors import BusyError, ReadError
from mlxglm.model.sweep import Sweep
from mlxglm.system.awake import Awake
from tests.engines import Pending, assert_case, case_request, engine_of, layer_log, run, run_together

SHORT_CASES = ["hello", "identity", "sum_thinking", "repeat_multibyte", "chinese_emoji"]


def test_concurrent_requests_share_their_reads():
    requests = [case_request(name) for name in SHORT_CASES]
    with engine_of(mtp="off", batch=8, expert_slots=10) as engine:
        for request in requests:
            run(engine, request)
        in_turn = engine.totals().expert_bytes_read
        run_together(engine, requests)
        assert engine.totals().expert_bytes_read - in_turn < 0.9 * in_turn


def test_a_long_prefill_reports_progress_and_yields_to_decoding():
    order, started = [], threading.Event()

    def note(sequence, event):
        order.append((sequence.id, type(event)))
        if isinstance(event, Token):
            started.set()

    with engine_of(mtp="off", batch=2) as engine:
        short = Pending(engine, case_request("count_across_topk"), note)
        started.wait()
        long = run(engine, case_request("long_recall"), note)
        assert_case(short.result(), "count_across_topk")
    assert_case(long, "long_recall")
    progress = [event for event in long.events if isinstance(event, Progress)]
    assert [event.fraction for event in progress] == pytest.approx([n / 6 for n in range(7)])
    assert progress[1].seconds_left > 0 == progress[-1].seconds_left
    layers = [i for i, event in enumerate(order) if event == (2, Progress)]
    assert (1, Token) in order[layers[1] : layers[-1]]


def test_a_short_prompt_overtakes_a_long_one_without_stopping_it(monkeypatch):
    with engine_of(mtp="off", batch=2) as engine, layer_log(monkeypatch) as log:
        run_together(engine, [case_request("long_recall", max_tokens=1), case_request("hello", max_tokens=1)])
    assert log.index((0, 832)) < log.index((5, 8)) < log.index((5, 832))


def test_a_cancelled_prefill_stops_at_the_end_of_its_layer(monkeypatch):
    def cancel_at_two_layers(sequence, event):
        if isinstance(event, Progress) and event.fraction > 0.3:
            sequence.cancel()

    with engine_of(mtp="off") as engine, layer_log(monkeypatch) as log:
        result = run(engine, case_request("tool_add"), cancel_at_two_layers)
        assert (result.reason, log) == ("cancelled", [(0, 220), (1, 220)])
        assert_case(run(engine, case_request("hello")), "hello")


def test_a_cancelled_request_leaves_a_decoding_step_between_layers(monkeypatch):
    with engine_of(mtp="off", batch=2) as engine, layer_log(monkeypatch) as log:
        step = Sweep.step

        def cancelling(sweep):
            step(sweep)
            if log[-1] == (2, 2):
                leaving.sequence.cancel()

        with monkeypatch.context() as patch:
            patch.setattr(Sweep, "step", cancelling)
            with engine._changed:
                staying, leaving = (Pending(engine, case_request("identity")) for _ in range(2))
            assert leaving.result().reason == "cancelled"
            assert_case(staying.result(), "identity")
    assert log[6:12] == [(0, 2), (1, 2), (2, 2), (3, 1), (4, 1), (5, 1)]


def test_the_queue_is_bounded():
    with engine_of(max_queue=1) as engine:
        with engine._changed:
            running, waiting = (Pending(engine, case_request("hello")) for _ in range(2))
            with pytest.raises(BusyError):
                Pending(engine, case_request("hello"))
            waiting.sequence.cancel()
            third = Pending(engine, case_request("hello"))
        assert [each.result().reason for each in (running, waiting, third)] == ["stop", "cancelled", "stop"]


@pytest.fixture
def failing_reads(monkeypatch):
    """How many of the next reads fail."""
    left, preadv = [0], os.preadv

    def read(*arguments):
        if left[0] > 0:
            left[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", read)
    return left


def test_a_read_error_fails_that_request_only(failing_reads):
    with engine_of(mtp="on", expert_slots=8) as engine:
        for moment in (Progress, Token):

            def fail(sequence, event, moment=moment):
                failing_reads[0] += isinstance(event, moment) and not sequence.stats.decode_seconds

            error = run(engine, case_request("identity"), fail).error
            assert isinstance(error, ReadError)
            assert ".safetensors: Input/output error" in str(error)
            failing_reads[0] = 0
            assert_case(run(engine, case_request("identity")), "identity")


def test_requests_that_shared_a_failed_pass_each_try_again(failing_reads):
    def fail_once(sequence, event):
        failing_reads[0] += isinstance(event, Token) and sequence.stats.generated_tokens == 2

    with engine_of(mtp="off", batch=2, expert_slots=0) as engine:
        with engine._changed:
            first, second = Pending(engine, case_request("identity"), fail_once), Pending(engine, case_request("hello"))
        assert_case(first.result(), "identity")
        assert_case(second.result(), "hello")
    assert failing_reads == [0]


def test_a_fault_in_one_request_leaves_the_others_running(monkeypatch):
    class Broken:
        def allowed(self):
            return None

        def advance(self, token):
            if token == 258:
                raise RuntimeError("broken")

    requests = [case_request("identity"), case_request("sum_thinking")]
    monkeypatch.setattr(runner, "build_constraint", lambda r, _: Broken() if r.prompt == requests[0].prompt else None)
    with engine_of(mtp="on", batch=2, num_draft_tokens=0) as engine:
        bad, good = run_together(engine, requests)
    assert (bad.ids, str(bad.error)) == ([40, 648], "broken")
    assert_case(good, "sum_thinking")


def test_closing_finishes_every_request():
    with engine_of() as engine:
        pending = [Pending(engine, case_request("story")) for _ in range(3)]
    assert all(each.result().sequence.finished for each in pending)
    assert engine.sequences() == []


def test_caffeinate_runs_only_while_there_is_work(tmp_path, monkeypatch):
    program = tmp_path / "caffeinate"
    program.write_text(f"#!{sys.executable}\nimport time\ntime.sleep(60)\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    awake = Awake()
    awake.set(True)
    process = awake._process
    awake.set(True)
    assert (awake._process, process.args[1:], process.poll()) == (process, ["-i", "-w", str(os.getpid())], None)
    awake.set(False)
    assert process.poll() is not None
