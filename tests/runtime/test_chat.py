import io
import re
import shutil

import pytest

from kvpass.runtime.chat import Chat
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
