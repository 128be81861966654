"""Closing, threads, forks and exit; and memory over a long run."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvpass
from kvpass.runtime.device.workers import call_as_batch_task
from support.artifacts import copy_artifact


def run_python(program, *arguments):
    command = [sys.executable, "-c", f"import os, sys, kvpass\n{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_every_use_of_what_is_closed_is_refused(talker, tmp_path):
    model = kvpass.load(talker)
    sequence, tokens = model.new_sequence(), model.generate("w1")
    sequence.extend([1, 2])
    sequence.save(tmp_path / "saved")
    next(tokens)
    of_the_sequence = [
        lambda: sequence.extend([1]),
        lambda: sequence.truncate(0),
        lambda: sequence.drop(1),
        lambda: sequence.save(tmp_path / "other"),
        lambda: model.step([sequence], [1]),
    ]
    of_the_model = [
        model.new_sequence,
        lambda: model.cache_bytes,
        lambda: model.restore(tmp_path / "saved"),
        lambda: model.generate("w1"),
        lambda: next(tokens),
    ]
    for closing, uses in ((sequence, of_the_sequence), (model, of_the_sequence + of_the_model)):
        closing.close()
        closing.close()
        for use in uses:
            with pytest.raises(kvpass.KVPassError, match="is closed"):
                use()


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (lambda: "w1 " * 10**7, "has 30,000,000 characters"),
        (lambda: itertools.repeat(1), "at most 4,194,304"),
    ],
)
def test_a_prompt_without_end_is_refused_unread(talker, prompt, message):
    with kvpass.load(talker) as model, pytest.raises(kvpass.KVPassError, match=message):
        model.generate(prompt())


def test_two_threads_share_one_stream_of_tokens(talker):
    with kvpass.load(talker) as model, ThreadPoolExecutor(2) as pool:
        expected, tokens = list(model.generate([1], max_tokens=40)), model.generate([1], max_tokens=40)
        found = [token.id for part in pool.map(list, [tokens] * 2) for token in part]
    assert sorted(found) == sorted(token.id for token in expected)


def test_closing_while_another_thread_decodes(talker):
    def decode(sequence):
        with pytest.raises(kvpass.KVPassError, match="model is closed"):
            while True:
                sequence.extend([1, 2])
                sequence.truncate(0)

    for _ in range(5):
        with ThreadPoolExecutor(1) as pool, kvpass.load(talker) as model:
            decoding = pool.submit(decode, model.new_sequence())
            model.new_sequence().extend(range(40))
        decoding.result()


def test_a_fork_is_refused_and_exit_is_clean_while_a_thread_decodes(talker):
    program = """
import contextlib, threading
model = kvpass.load(sys.argv[1], threads=2)
sequence = model.new_sequence()
sequence.extend([1])
if not os.fork():
    try:
        sequence.extend([1])
    except kvpass.KVPassError as error:
        print(error)
    os.close(2)  # IREE's bindings list what the child cannot free
    sys.exit(0)
print(os.wait()[1])

def decode():
    with contextlib.suppress(kvpass.KVPassError):
        while True:
            sequence.extend(range(40))
            sequence.truncate(0)

threading.Thread(target=decode, daemon=True).start()
model.new_sequence().extend([1])
"""
    assert (
        run_python(program, talker)
        == "the model's threads do not survive a fork; load it in this process\n0\n"
    )


GROWTH = """
def held():
    pages = int(open("/proc/self/statm").read().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), *(len(os.listdir(f"/proc/self/{x}")) for x in ("fd", "task"))

def cycle():
    with kvpass.load(sys.argv[1], threads=2) as model:
        list(model.generate([1, 2], max_tokens=2))

def step():
    sequence.truncate(len(sequence) % model.context)
    sequence.extend([1])

model = kvpass.load(sys.argv[1], threads=2)
sequence = model.new_sequence()
for work, warming, count in ((cycle, 20, int(sys.argv[2])), (step, 300, int(sys.argv[3]))):
    for _ in range(warming):
        work()
    before = held()
    for _ in range(count):
        work()
    print(*(now - then for now, then in zip(held(), before)))
"""


def assert_flat(artifact, cycles, steps):
    growth = [
        list(map(int, line.split())) for line in run_python(GROWTH, artifact, cycles, steps).splitlines()
    ]
    assert len(growth) == 2
    for memory, files, threads in growth:
        assert memory < 2**20 and files <= 0 and threads <= 0, growth


def test_memory_stays_flat(talker):
    assert_flat(talker, 30, 1000)


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, 2])
def test_memory_stays_flat_for_long(tiny, compiled, devices):
    assert_flat(compiled(tiny(num_hidden_layers=1), devices=devices), 200, 100_000)


def test_an_interrupt_anywhere_in_a_call_leaves_a_process_that_ends_cleanly(talker):
    """A profile function stands for the signal, and raises at each call and return in turn."""
    program = """
import itertools
kept, files = [], ("engine.py", "module.py", "transfers.py", "step_arguments.py", "workers.py")
for last in itertools.count():
    events = itertools.count()

    def interrupt(frame, event, argument):
        is_ours = frame.f_code.co_filename.endswith(files)
        if is_ours and event in ("call", "c_return") and next(events) == last:
            raise KeyboardInterrupt

    try:
        with kvpass.load(sys.argv[1], threads=2) as model:
            sys.setprofile(interrupt)
            list(model.generate([1, 2], max_tokens=2))
            sys.setprofile(None)
        break
    except KeyboardInterrupt as error:
        kept[:] = [error]  # which frees the last one's frames, long after its model was closed
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
print(last)
"""
    assert int(run_python(program, talker)) > 50


def test_a_signal_handlers_error_is_told_from_the_schedulers(monkeypatch):
    set_policy, calls = os.sched_setscheduler, []

    def time_out(thread, policy, priority):
        set_policy(thread, policy, priority)
        if policy == os.SCHED_BATCH:
            raise TimeoutError

    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "not permitted")

    monkeypatch.setattr(os, "sched_setscheduler", time_out)
    with pytest.raises(TimeoutError):
        call_as_batch_task(calls.append, "interrupted")
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    call_as_batch_task(calls.append, "refused")
    assert calls == ["refused"]


def test_a_loaded_model_is_whole(talker, tmp_path, monkeypatch):
    with kvpass.load(talker) as model:
        expected = list(model.generate("w1 w2", max_tokens=6))
    monkeypatch.chdir(copy_artifact(talker, tmp_path / "artifact").parent)
    with kvpass.load("artifact") as model:
        monkeypatch.chdir("/")
        (tmp_path / "artifact" / "chat_template.jinja").write_text("w9")
        shutil.rmtree(tmp_path / "artifact")
        assert list(model.generate("w1 w2", max_tokens=6)) == expected
