import io
import itertools
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import pytest

import kvpass
from kvpass.runtime.chat import Chat
from kvpass.runtime.device.engine import Engine
from kvpass.runtime.text.options import Decoding
from support.commands import run_kvpass
from support.streaming_llm import streaming_logits
from support.texts import greedy
from support.tiny_models import load_reference


@pytest.fixture
def chat(talker, capsys, monkeypatch):
    def run(text, *flags, artifact=talker):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        status, out, err = run_kvpass(capsys, "chat", artifact, *flags)
        return status, [[int(word[1:]) for word in line.split()] for line in out.splitlines()], err

    return run


def test_each_turn_processes_only_its_new_tokens(tiny, chat, calls):
    status, answers, err = chat("\ufeffw3 w4\r\n\r\nw5\nw6 w1 w2", "--max-tokens", 6, "--system", "w9")
    assert status == 0
    transcript = [100, 9]
    for question, answer in zip([[3, 4], [5], [6, 1, 2]], answers, strict=True):
        transcript += [*question, 7]
        assert answer == greedy(tiny(), transcript, 6)
        transcript += [*answer, 8]
    assert sum(map(len, calls)) == len(transcript) - 2  # all but the last answer's last token, and its end
    assert re.findall(r"read (\d+) new", err) == ["5", "4", "6"]


def test_a_template_that_rewrites_earlier_turns_is_followed(tiny, talker, chat, tmp_path):
    artifact = shutil.copytree(talker, tmp_path / "artifact")
    (artifact / "chat_template.jinja").write_text(
        "{% for message in messages %} {{ message.content.split()[0] }}{% endfor %}"
    )
    _, answers, _ = chat("w3\nw5\n", "--max-tokens", 6, artifact=artifact)
    assert answers[1] == greedy(tiny(), [3, answers[0][0], 5], 6)


@pytest.mark.parametrize("text", ["w3\n" * 9, "w3\n" + "w4 " * 80], ids=["in an answer", "in a question"])
def test_a_full_context_stops_the_chat(chat, text):
    status, answers, err = chat(text, "--max-tokens", 20)
    assert (status, len(answers[0])) == (2, 20)
    assert "context of 96 tokens is full" in err and "--sink-tokens" in err.splitlines()[-1]


@pytest.mark.parametrize("end", [None, 60])
def test_with_sink_tokens_it_goes_on(tiny, talker, chat, ending_at, monkeypatch, end):
    answers, answer = [], Chat.answer  # as ids, since the text leaves special tokens out

    def recording(*given):
        tokens = list(answer(*given))
        answers.append([token.id for token in tokens])
        return iter(tokens)

    monkeypatch.setattr(Chat, "answer", recording)
    artifact = talker if end is None else ending_at(talker, end)
    text = "".join(f"w{turn} w2\n" for turn in range(20))
    status, lines, _ = chat(text, "--max-tokens", 12, "--sink-tokens", 4, artifact=artifact)
    assert (status, len(lines)) == (0, 20)

    transcript, rows, chosen = [100], [], []
    for turn, ids in enumerate(answers):
        transcript += [turn, 2, 7]
        choices = [*ids, end][:12]
        rows += range(len(transcript) - 1, len(transcript) - 1 + len(choices))
        chosen += choices
        transcript += [*ids, 8]
    assert len(transcript) > 150 and (end is None or end in chosen[-50:])
    assert chosen == streaming_logits(load_reference(tiny()), transcript, 96, 4, 5)[rows].argmax(-1).tolist()


def test_refusals(tiny, compiled, chat):
    assert "no tokenizer" in chat("w1", artifact=compiled(tiny()))[2]
    assert "--sink-tokens must be" in chat("w1", "--sink-tokens", -1)[2]


def test_sink_tokens_keep_the_system_message(talker):
    with kvpass.load(talker, threads=1) as model:
        system = list(range(10, 30))
        own = Chat(model, Decoding(max_tokens=12), " ".join(f"w{each}" for each in system), sink_tokens=4)
        for _ in range(12):
            list(own.answer("w3 w4"))
        assert own.sequence.history.evicted and own.sequence.history.tokens[:21] == [100, *system]
        with pytest.raises(kvpass.KVPassError, match="system message fills the context"):
            Chat(model, Decoding(), "w1 " * 99, sink_tokens=4)


def test_ctrl_c_stops_the_answer_and_the_chat_goes_on(tiny, chat, monkeypatch):
    run, calls = Engine.run, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    monkeypatch.setattr(Engine, "run", interrupted)
    status, answers, err = chat("w3\nw5\n", "--max-tokens", 9)
    assert (status, answers[0]) == (0, greedy(tiny(), [100, 3, 7], 3)) and "; stopped" in err
    assert answers[1] == greedy(tiny(), [100, 3, 7, *answers[0], 8, 5, 7], 9)


def test_a_terminal_has_editing_history_and_paste(talker):
    terminal, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvpass", "chat", talker, "--max-tokens", "1", "--threads", "1"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = subprocess.Popen(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, env=environment)
    os.close(theirs)
    shown = b""
    try:
        pasted, edited, up, dropped = (
            b"\x1b[200~w1\nw2\nw3 w4\x1b[201~\r",
            b"w1 w2\x7f\x7f\r",
            b"\x1b[A\x1b[A\r",
            b"w5\x03",
        )
        for number, keys in enumerate([pasted, edited, up, dropped, b"\x04"], 1):
            while shown.count(b"\x1b[?2004h") < number or not shown.rpartition(b"\x1b[?2004h")[2].count(b">"):
                shown += os.read(terminal, 4096)  # until the next prompt
            os.write(terminal, keys)
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(terminal)
    assert re.findall(rb"read (\d+) new", shown) == [b"6", b"4", b"7"]
