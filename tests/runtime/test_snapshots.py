"""How much of a recurrent model's work is done again. The fake engine checks each state that it reads."""

from unittest.mock import Mock

import pytest

from kvpass.cache_spec import STATE_ENTRIES, STATE_POOL
from kvpass.runtime.cache.appending import append
from kvpass.runtime.cache.cache import Run
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.generation import Generation
from kvpass.targets.kernels.abi import STATE_SNAPSHOTS
from support.fake_engine import Rig, expected, ids, text

CONTEXT = 2000


def default_rig(slots=1):
    return Rig(slots, (600, 600), CONTEXT, STATE_POOL.default_pages(CONTEXT, slots))


def cached(rig, prompt, count=2):
    stream = rig.ask(prompt, count)
    assert ids(stream) == expected(prompt, count)
    return stream.cached_tokens


def test_the_kernels_read_as_many_snapshots_as_a_table_has():
    assert STATE_ENTRIES == 1 + 2 * STATE_SNAPSHOTS


@pytest.mark.parametrize("length", [101, 300, 1600])
def test_a_short_prefix_of_a_long_prompt_is_reused_and_then_exactly(length):
    rig = default_rig()
    assert cached(rig, text(length), 70) == 0
    assert 96 <= cached(rig, [*text(100), 50, *text(40, 1)]) <= 100
    assert cached(rig, [*text(100), 51, *text(40, 2)]) == 100
    rig.assert_nothing_is_held()


def test_a_prompt_again_a_changed_end_and_the_next_turn_are_all_reused():
    rig, prompt = default_rig(), text(700)
    cached(rig, prompt, 100)
    assert cached(rig, [*prompt, *expected(prompt, 100), 50]) == 799
    assert cached(rig, prompt) == 699
    assert cached(rig, [*prompt[:-5], 50, 51]) >= 700 - 16


def test_many_clients_keep_their_shared_prefix():
    rig = default_rig(slots=8)
    for wave in range(4):
        prompts = [[*text(300), 10 + number, *[20 + wave] * 40] for number in range(8)]
        streams = [rig.ask(prompt, 70) for prompt in prompts]
        assert [ids(each) for each in streams] == [expected(prompt, 70) for prompt in prompts]
        assert min(each.cached_tokens for each in streams[0 if wave else 2 :]) >= 300


def test_a_rejected_draft_takes_no_call_of_its_own():
    rig, prompt = default_rig(), text(400)
    stream = rig.ask(prompt, 300, lookup=True)
    assert ids(stream) == expected(prompt, 300)
    request = stream._request
    assert request.drafted > request.accepted > 0
    assert len(rig.engine.calls) == 300 - request.accepted
    assert sum(map(len, rig.engine.calls)) <= 400 + 299 + request.drafted


def test_without_a_page_to_undo_it_nothing_is_drafted():
    rig = Rig(1, (600, 600), CONTEXT, state_pages=1)
    stream = rig.ask(text(100), 50, lookup=True)
    assert ids(stream) == expected(text(100), 50) and not stream._request.drafted


@pytest.mark.parametrize(("dropped", "most_again"), [(1, 32), (20, 32), (600, 516), (1400, 4)])
def test_a_crop_runs_again_from_the_nearest_snapshot(dropped, most_again):
    rig = default_rig()
    history = rig.cache.open()
    append(rig.cache, [Run(history, text(1400), 0)])
    for token in text(100, 1):
        append(rig.cache, [Run(history, [token], 0)])
    history.truncate(1500 - dropped)
    rig.engine.calls.clear()
    append(rig.cache, [Run(history, [3], 1)])
    assert sum(map(len, rig.engine.calls)) <= most_again + 1


def test_a_fork_shares_the_state_until_one_goes_on():
    rig = default_rig(slots=2)
    append(rig.cache, [Run(first := rig.cache.open(), text(40), 0)])
    before, second = rig.cache.bytes_used, rig.cache.fork(first)
    assert rig.cache.bytes_used == before
    rig.engine.calls.clear()
    tokens = append(rig.cache, [Run(first, [1], 1), Run(second, [2], 1)], greedy=True)
    assert tokens.tolist() == [expected([*text(40), last], 1)[0] for last in (1, 2)]
    assert rig.engine.calls == [[0, 1]]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("rewritten", [0, 2])
def test_a_chat_for_each_slot_keeps_its_turn(together, rewritten):
    """A template may drop the last tokens of the earlier prompt, as Qwen's does its `<think>`."""
    rig, chats = default_rig(slots=4), [[10 + number, *text(100, number)] for number in range(4)]
    least = [0] * len(chats)
    for turn in range(3):
        streams = []
        for prompt in chats:
            streams.append(rig.ask(prompt, 5))
            if not together:
                ids(streams[-1])
        for at, (prompt, stream) in enumerate(zip(chats, streams, strict=True)):
            ids(stream)
            assert stream.cached_tokens >= least[at]
            least[at] = len(prompt) - 16
            chats[at] = [*prompt[: len(prompt) - rewritten], *[50] * rewritten, *expected(prompt, 5)]
            chats[at] += text(30, turn)
    rig.assert_nothing_is_held()


def test_several_system_prompts_are_all_kept():
    rig = default_rig(slots=4)
    for number in range(12):
        reused = cached(rig, [10 + number % 4, *text(59), *[20 + number] * 80])
        assert number < 8 or reused == 60


def test_the_latest_prompt_has_its_snapshots_in_a_full_pool():
    rig = default_rig(slots=4)
    for number in range(12):
        cached(rig, [10 + number, *text(40)])
    cached(rig, text(300), 40)
    assert cached(rig, [*text(100), 50]) == 96


def test_a_small_pool_keeps_the_snapshot_of_a_next_turn():
    rig = Rig(1, (600, 600), CONTEXT, state_pages=2)
    cached(rig, text(140), 70)
    assert cached(rig, [*text(140)[:-2], 50]) == 124


def test_an_interrupt_while_planning_spares_a_chats_state(monkeypatch):
    rig, prompt = default_rig(slots=2), text(40)
    request = Request(rig.answer(prompt, 60))
    request.continue_in(rig.cache.open(), list(prompt))
    chat = Generation(request, rig.scheduler, rig.cache.lock, rig)
    first = next(chat).id
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(rig.engine, "write_table", Mock(side_effect=KeyboardInterrupt))
        ids(rig.ask([1], 1))
    assert [first, *ids(chat)] == expected(prompt, 60)


def test_interrupted_prompts_leave_room_for_snapshots(monkeypatch):
    rig = default_rig()
    for seed in range(3):
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(rig.engine, "run", Mock(side_effect=KeyboardInterrupt))
            ids(rig.ask(text(300, seed), 1))
    assert [cached(rig, text(100)) for _ in range(2)] == [0, 99]
