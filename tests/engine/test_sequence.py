"""A sequence owns its ending, and everything else can be rebuilt from its log."""

from dataclasses import replace

import pytest

from mlxglm.chat import Reply
from mlxglm.engine.follower import Follower
from mlxglm.engine.outputs import Outcome, Token
from mlxglm.engine.reply import Delta
from mlxglm.engine.request import Grammar, ReplyFormat, Request, Sampling
from mlxglm.engine.sequence import Sequence
from tests.engines import Pending, case_request, engine_of, run, tokenizer

CALL = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"


def said(text, **form):
    sequence = Sequence(1, Request([0], reply=ReplyFormat(**form)), 1000, tokenizer())
    sequence.apply(Outcome(tokens=[Token(token) for token in tokenizer().encode(text)]))
    return sequence


@pytest.mark.parametrize(
    ("text", "form", "kept"),
    [
        ("one, two, three", {"stop_strings": [","]}, "one,"),
        (CALL * 2, {"is_chat": True, "tools": [{"name": "add"}], "one_call": True}, CALL),
    ],
)
def test_text_ends_a_sequence_that_nobody_follows(text, form, kept):
    sequence = said(text, **form)
    sequence.cancel()
    assert (sequence.finish_reason, tokenizer().decode(token.id for token in sequence.log)) == ("stop", kept)


def test_a_late_follower_reads_the_whole_reply_once():
    follower = Follower(said("Hm.</think>one, two", is_chat=True, thinking=True, stop_strings=[","]))
    deltas = [update for update in follower.read() if isinstance(update, Delta)]
    assert sum((delta.reply for delta in deltas), Reply()) == Reply("Hm.", "one")
    assert (deltas[-1].stop_string, follower.done, list(follower.read())) == (",", True, [])


def test_a_stop_string_inside_accepted_drafts_leaves_a_sound_prompt_cache():
    request = case_request("count_across_topk", reply=ReplyFormat(stop_strings=["12"]))
    with engine_of(mtp="on", prompt_cache="memory") as engine:
        cut = run(engine, request)
        rest = run(engine, replace(request, prompt=[*request.prompt, *cut.ids], max_tokens=4, reply=ReplyFormat()))
    assert tokenizer().decode(cut.ids + rest.ids).endswith("11, 12, 13,")
    assert rest.stats.cached_tokens == len(request.prompt) + len(cut.ids) - 1


@pytest.mark.parametrize("grammar", [Grammar(), Grammar(schema='{"type": "array", "items": {"type": "string"}}')])
def test_a_sampled_reply_goes_on_from_its_log_in_another_engine(grammar):
    request = case_request("story", max_tokens=24, sampling=Sampling(1.5, frequency_penalty=0.5), grammar=grammar)
    with engine_of(mtp="off") as engine:
        whole = run(engine, replace(request, sampling=replace(request.sampling, seed=3))).sequence
        assert run(engine, replace(request, max_tokens=1)).sequence.request.sampling.seed is not None
    assert len(whole.log) > 3
    with engine_of(mtp="on") as engine:
        with engine._changed:
            pending = Pending(engine, whole.request)
            pending.sequence.apply(Outcome(tokens=whole.log[:3]))
        assert pending.result().sequence.log == whole.log
