import random

from mlxglm.chat.stops import StopMatcher


def test_a_possible_start_is_held_until_it_is_decided():
    matcher = StopMatcher(["END", ""])
    assert [matcher.feed(text) for text in ("a E", "N", "x", " EN")] == ["a ", "", "ENx", " "]
    assert (matcher.finish(), matcher.matched) == ("EN", None)


def test_any_cut_stops_where_the_first_stop_string_ends():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        ends = [end for end in range(21) if text[:end].endswith(tuple(stops))]
        stop = max((s for s in stops if text[: ends[0]].endswith(s)), key=len) if ends else None
        matcher, step = StopMatcher(stops), rng.randint(1, 20)
        kept = "".join(matcher.feed(text[i : i + step]) for i in range(0, 20, step)) + matcher.finish()
        assert (kept, matcher.matched) == (text[: ends[0] - len(stop)] if ends else text, stop)
