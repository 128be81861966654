import json

import pytest

import kvpass
from support.commands import run_kvpass
from support.texts import greedy
from support.tiny_models import random_ids


@pytest.fixture
def answer(talker, tmp_path, capsys):
    def run(lines, *flags, artifact=talker):
        text = lines if isinstance(lines, bytes) else "\n".join(map(json.dumps, lines)).encode()
        (tmp_path / "in.jsonl").write_bytes(text)
        status, out, err = run_kvpass(
            capsys, "generate", artifact, "--prompts", tmp_path / "in.jsonl", *flags
        )
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_each_prompt_matches_its_own_run_and_the_slots_stay_full(tiny, answer, calls):
    lengths = [(30, 20), (1, 3), (7, 0), (12, 9), (40, 1), (3, 11), (5, 6)]
    requests = [{"prompt_ids": random_ids(n, seed=n), "max_tokens": most, "id": n} for n, most in lengths]
    status, answers, _ = answer(requests)
    assert status == 0
    for request, own in zip(requests, answers, strict=True):
        expected = greedy(tiny(), request["prompt_ids"], 20)[: request["max_tokens"]]
        assert (own["id"], own["token_ids"], own["finish"]) == (request["id"], expected, "length")
    # The 50 tokens take as many calls as the longest answer.
    assert [len(set(call)) for call in calls] == [3] * 15 + [1] * 5


def test_text_sampling_and_end_tokens(talker, answer, ending_at):
    artifact = ending_at(talker, 60)
    requests = ["w3 w4", {"prompt": "w3 w4", "seed": 2}, {"prompt": "w9", "temperature": 0}, "w5", "w6"]
    requests += [{"prompt": "w7", "seed": seed} for seed in range(3, 9)]  # so that some reach the limit
    _, answers, _ = answer(requests, "--temp", 1, "--seed", 1, "--max-tokens", 60, artifact=artifact)
    with kvpass.load(artifact) as model:
        for own in answers:
            settings = {"temperature": own.get("temperature", 1), "seed": own.get("seed", 1)}
            tokens = list(model.generate(own["prompt"], max_tokens=60, **settings))
            assert own["text"] == "".join(token.text for token in tokens)
            assert own["finish"] == ("length" if len(tokens) == 60 else "end")
    assert {own["finish"] for own in answers} == {"length", "end"}


def test_a_full_context_cuts_one_answer_and_not_the_others(answer):
    status, answers, err = answer([[1] * 90, [2]], "--max-tokens", 20)
    assert [(len(own["token_ids"]), own["finish"]) for own in answers] == [(7, "context"), (20, "length")]
    assert status == 2 and "in.jsonl:1; that is the longest that this export allows" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(answer, encoding):
    saved = '\r\n{"prompt": "w1\u2028w2"}\r\n  \r\n"w3"\r\n\r\n'.encode(encoding)
    assert answer(saved, "--max-tokens", 3)[:2] == answer(["w1\u2028w2", "w3"], "--max-tokens", 3)[:2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"plain text", ":2: it is not JSON"),
        (b'{"promt": "w1"}', ":2: 'promt' is not one of"),
        (b'{"id": 1}', ":2: it needs one of prompt, prompt_ids and messages"),
        (b'{"prompt": {"1": 2}}', ":2: a prompt must be text or a list"),
        (b'{"prompt_ids": "w1"}', ":2: a prompt must be text or a list"),
        (b'{"prompt": ""}', ":2: the prompt is empty"),
        (b"[1, 101]", ":2: a token id must be"),
        (b'{"prompt": "w1", "top_p": "high"}', ":2: --top-p must be"),
        (b'"' + b"w1 " * 99 + b'"', ":2: the context of 96 tokens is full"),
        (b'"caf\xe9"', "is not UTF-8 text"),
    ],
)
def test_a_bad_line_is_refused_before_anything_runs(answer, line, message):
    status, answers, err = answer(b'"w1 w2"\n' + line)
    assert (status, answers, err.count("\n")) == (2, [], 1)
    assert message in err


def test_other_refusals(answer):
    assert "has no prompts" in answer(b"\n")[2]
    assert "--prompt-cache is for one prompt" in answer(["w1"], "--prompt-cache", "saved")[2]


@pytest.mark.parametrize("flags", [["--prompt-lookup"], ["--draft"], ["--sink-tokens", 4]], ids=str)
def test_drafts_and_sink_tokens_work_in_a_batch(talker, answer, calls, flags):
    prompts, has_sinks = [[1, 2, 3] * 20, [4, 5] * 9, [6], [7, 8] * 5], "--sink-tokens" in flags
    flags = [*flags, talker] if flags == ["--draft"] else flags
    status, answers, _ = answer(prompts, "--max-tokens", 60 if has_sinks else 30, *flags)
    assert status == 0 and max(len(set(call)) for call in calls) == 3
    with kvpass.load(talker) as model:
        settings = {"max_tokens": 60, "sink_tokens": 4} if has_sinks else {"max_tokens": 30}
        for prompt, own in zip(prompts, answers, strict=True):
            assert own["token_ids"] == [token.id for token in model.generate(prompt, **settings)]


def test_a_table_with_empty_cells(answer):
    lines = [
        {"prompt": "w3", "prompt_ids": None, "max_tokens": 3.0, "seed": 1.0, "temperature": 1},
        {"prompt": None, "prompt_ids": [4.0], "max_tokens": None, "seed": None, "temperature": None},
    ]
    clean = [{"prompt": "w3", "max_tokens": 3, "seed": 1, "temperature": 1}, [4]]
    found, expected = (
        [each["token_ids"] for each in answer(given, "--max-tokens", 5)[1]] for given in (lines, clean)
    )
    assert found == expected and list(map(len, found)) == [3, 5]
