"""The scheduler on a fake engine, whose next token depends on all that it reads through the page tables."""

import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvpass.errors import KVPassError
from kvpass.runtime.arguments import ImageToken
from kvpass.runtime.cache.appending import append
from kvpass.runtime.cache.cache import Run
from kvpass.runtime.decoding.scheduler import PROMPT_TOKENS_BESIDE_DECODING
from kvpass.runtime.device.batch import NotFiniteError
from support.fake_engine import BAD, Rig, expected, ids, text


def test_a_long_prompt_does_not_stop_the_others_tokens():
    rig = Rig()
    short = rig.ask(text(3), 30)
    first = next(short).id
    long = rig.ask(text(1000, 1), 2)
    assert ids(long) == expected(text(1000, 1), 2)
    assert all(call.count(0) == 1 for call in rig.engine.calls[1:])
    assert max(call.count(1) for call in rig.engine.calls) == PROMPT_TOKENS_BESIDE_DECODING
    assert [first, *ids(short)] == expected(text(3), 30)


def test_requests_wait_for_a_slot_in_their_order():
    rig = Rig(slots=2)
    streams = [rig.ask(text(5, seed), 4) for seed in range(6)]
    assert ids(streams[3]) == expected(text(5, 3), 4)
    assert [each.finish_reason for each in streams] == ["length"] * 4 + [None] * 2
    assert [ids(streams[at]) for at in (5, 0)] == [expected(text(5, at), 4) for at in (5, 0)]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5, "seed": 3}], ids=str)
def test_the_latest_are_preempted_and_recomputed(settings):
    rig = Rig(pages=(12, 20))
    streams = [rig.ask(text(10, seed), 70, **settings) for seed in range(4)]
    found = [ids(streams[0])]
    assert rig.scheduler.preemptions and streams[3].finish_reason is None
    found += map(ids, streams[1:])
    assert found == [ids(Rig().ask(text(10, seed), 70, **settings)) for seed in range(4)]
    rig.assert_nothing_is_held()


def test_closing_or_dropping_a_stream_frees_its_slot():
    rig = Rig(slots=1)
    running, waiting, last = (rig.ask(text(5, seed), 500) for seed in range(3))
    next(running)
    waiting.close()
    del running
    assert next(last).id == expected(text(5, 2), 1)[0] and len(rig.engine.calls) == 2
    last.close()
    assert (ids(last), last.finish_reason, waiting.finish_reason) == ([], "cancelled", "cancelled")
    rig.assert_nothing_is_held()


@pytest.mark.parametrize("state_pages", [0, 3, 9])
def test_one_request_fails_alone(state_pages):
    rig = Rig(state_pages=state_pages)
    before, bad, after = (rig.ask(prompt, 9) for prompt in (text(5), [1, BAD, 2], text(6, 1)))
    assert (ids(before), ids(after)) == (expected(text(5), 9), expected(text(6, 1), 9))
    with pytest.raises(NotFiniteError):
        next(bad)
    assert bad.finish_reason == "error"
    rig.assert_nothing_is_held()


def test_what_can_never_fit_is_refused_and_an_answer_ends_with_the_cache():
    rig, found = Rig(pages=(4, 20)), []
    with pytest.raises(KVPassError, match="larger --cache-memory"):
        rig.cache.check_room(0, 33)
    stream = rig.ask(text(30), 9)
    with pytest.raises(KVPassError, match="cache is full"):
        found.extend(token.id for token in stream)
    assert (found, stream.finish_reason) == (expected(text(30), 3), "context")


@pytest.mark.parametrize(("slots", "message"), [(1, "slots are in use"), (2, "no free page")])
def test_nobody_waits_for_a_sequence_that_is_not_the_schedulers(slots, message):
    rig = Rig(slots=slots, pages=(4, 20))
    append(rig.cache, [Run(rig.cache.open(), text(30), 0)])
    with pytest.raises(KVPassError, match=message):
        next(rig.ask(text(5), 1))


@pytest.mark.parametrize(("last", "state_pages"), [(last, 5 * (last % 2)) for last in range(0, 1500, 5)])
def test_an_interrupt_anywhere_leaks_nothing_and_spares_the_neighbours(last, state_pages):
    """A profile function stands for the signal, and raises at that call or return."""
    rig, events = Rig(slots=2, pages=(12, 20), state_pages=state_pages), itertools.count()
    first, *others = (rig.ask(text(10 + seed), 12) for seed in range(3))

    def interrupt(frame, event, argument):
        is_ours = "kvpass" in frame.f_code.co_filename and not frame.f_code.co_name.startswith("<")
        if is_ours and event in ("call", "c_return") and next(events) == last:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        ids(first)
    sys.setprofile(None)
    first.close()
    lost = 0
    for seed, stream in enumerate(others, 1):
        try:
            assert ids(stream) == expected(text(10 + seed), 12)
        except KVPassError as error:
            lost += 1
            assert "interrupted" in str(error)
    assert lost <= 1
    with ThreadPoolExecutor(1) as other:
        assert other.submit(rig.cache.lock.run_if_free, rig.assert_nothing_is_held).result()


def test_a_prefix_is_reused_until_its_memory_is_needed():
    rig = Rig(pages=(12, 20))
    for prompt, cached in [
        (text(50), 0),
        (text(50), 49),
        ([*text(21), 50], 21),
        (text(95, 1), 0),
        (text(50), 0),
    ]:
        stream = rig.ask(prompt, 1)
        assert (ids(stream), stream.cached_tokens) == (expected(prompt, 1), cached)


def test_images_match_by_their_contents():
    rig = Rig()
    for shade, cached in [(1, 0), (2, 10), (1, 30), (None, 10)]:
        image = 6 if shade is None else ImageToken(6, np.full(4, shade))
        stream = rig.ask(prompt := [*text(10), image, *text(20, 1)], 5)
        assert (ids(stream), stream.cached_tokens) == (expected(prompt, 5), cached)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_any_load_gives_each_request_its_own_tokens(seed, has_state):
    chance = random.Random(seed)
    slots, pages = chance.randint(1, 5), (chance.randint(13, 30), chance.randint(5, 16))
    rig = Rig(slots, pages, state_pages=has_state * (1 + seed % 13))
    asked = []
    for _ in range(25):
        prompt = text(chance.randint(1, 60), chance.randint(0, 2)) + text(
            chance.randint(0, 5), chance.random()
        )
        count = chance.randint(1, 35)
        asked.append((rig.ask(prompt, count, lookup=chance.random() < 0.4), expected(prompt, count)))
        for _ in range(chance.randint(0, 12)):
            rig.scheduler.step()
        if chance.random() < 0.2:
            asked.pop(chance.randrange(len(asked)))[0].close()
    chance.shuffle(asked)
    assert [ids(stream) for stream, _ in asked] == [tokens for _, tokens in asked]
    rig.assert_nothing_is_held()


def test_a_salt_keeps_prefixes_apart():
    rig, prompt, cached = Rig(), [number % 7 for number in range(100)], []
    for salt in (None, "a", "b", "a", None):
        answer = rig.ask(prompt, 3)
        answer._request.salt = salt
        assert [token.id for token in answer] == expected(prompt, 3)
        cached.append(answer.cached_tokens)
    assert cached == [0, 0, 0, 99, 99]
