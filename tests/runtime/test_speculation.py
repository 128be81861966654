import itertools
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch

import kvpass
from kvpass.runtime.decoding.drafters import DraftModel, PromptLookup
from kvpass.runtime.decoding.speculation import Speculation
from support.commands import run_kvpass
from support.texts import greedy
from support.tiny_models import VOCABULARY, load_reference, random_ids, reference_logits

PROMPT = random_ids(12)


@pytest.fixture(scope="module")
def blurred(tiny, tmp_path_factory):
    """A checkpoint that agrees with tiny() on most tokens, but not on all."""
    model, generator = load_reference(tiny()), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * parameter.std() * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder := tmp_path_factory.mktemp("blurred"))
    return folder


@pytest.fixture
def draft(blurred, compiled):
    with kvpass.load(compiled(blurred)) as model:
        yield model


@pytest.fixture
def model(talker):
    with kvpass.load(talker) as loaded:
        yield loaded


@pytest.fixture
def proposals(monkeypatch, cheap_drafts):
    """Each (tokens, draft)."""
    recorded, propose = [], Speculation.propose

    def recording(speculation, tokens, most):
        recorded.append((list(tokens), propose(speculation, tokens, most)))
        return recorded[-1][1]

    monkeypatch.setattr(Speculation, "propose", recording)
    return recorded


def ids_of(tokens):
    return [token.id for token in tokens]


def assert_drafted_by(checkpoint, tokens, proposal):
    logits = reference_logits(load_reference(checkpoint), tokens + proposal)
    assert proposal == logits[len(tokens) - 1 : -1].argmax(-1).tolist()


def test_both_caches_are_cropped_after_a_rejection(tiny, blurred, model, draft, proposals):
    tokens = model.generate(PROMPT, max_tokens=70, draft=draft)
    assert ids_of(tokens) == greedy(tiny(), PROMPT, 70)
    assert 25 < tokens.accepted < tokens.drafted - 5 == sum(len(each) for _, each in proposals) - 5
    # A draft whose cache kept rejected tokens would propose others, and only be accepted less.
    for before, proposal in proposals:
        assert_drafted_by(blurred, before, proposal)


def test_a_draft_reads_each_token_once(model, draft, proposals, monkeypatch):
    lengths, append = [], draft.cache.call
    monkeypatch.setattr(
        draft.cache, "call", lambda runs, *rest: lengths.append(len(runs[0][1])) or append(runs, *rest)
    )
    list(model.generate(PROMPT, max_tokens=70, draft=draft))
    assert lengths[0] == len(PROMPT) and max(lengths[1:]) <= 2


@pytest.mark.parametrize("options", [{}, {"devices": 3, "split": "tokens"}], ids=str)
def test_sliding_layers_are_never_rebuilt(mixed, compiled, draft, proposals, calls, options):
    with kvpass.load(compiled(mixed, max_sequences=3, **options)) as model:
        for keywords in ({"draft": draft}, {"draft": model}, {"prompt_lookup": True}):
            assert ids_of(model.generate(PROMPT, max_tokens=80, **keywords)) == greedy(mixed, PROMPT, 80)
    assert max(map(len, calls)) <= 17 and sum(len(call) == 17 for call in calls) <= 3


def test_limits_hold_inside_an_accepted_run(tiny, talker, model, proposals, ending_at):
    expected = greedy(tiny(), PROMPT, 85)
    for count in range(12):
        assert ids_of(model.generate(PROMPT, max_tokens=count, draft=model)) == expected[:count]
    assert max(len(proposal) for _, proposal in proposals) > 2

    tokens = []
    with pytest.raises(kvpass.KVPassError, match="context of 96 tokens is full"):
        for token in model.generate(PROMPT, draft=model):
            tokens.append(token.id)
    assert tokens == expected

    for end in set(expected[:12]):
        with kvpass.load(ending_at(talker, end)) as ending:
            assert ids_of(ending.generate(PROMPT, draft=model)) == expected[: expected.index(end)]


def test_a_draft_with_a_shorter_context(tiny, compiled, draft, proposals):
    with kvpass.load(compiled(tiny(), context=1100, max_sequences=3)) as model:
        tokens = model.generate(random_ids(90), max_tokens=70, draft=draft)
        assert ids_of(tokens) == ids_of(model.generate(random_ids(90), max_tokens=70))
    assert any(proposal for before, proposal in proposals if len(before) > draft.context)


def test_sampled_output_has_the_targets_distribution(tiny, model, draft, proposals):
    runs, top_k, reference = 1200, 3, load_reference(tiny())

    def chances(ids, depth):
        if depth == 0:
            return {(): 1.0}
        top = torch.from_numpy(reference_logits(reference, ids)[-1]).topk(top_k)
        return {
            (token, *rest): chance * later
            for token, chance in zip(
                top.indices.tolist(), (top.values / 0.7).softmax(0).tolist(), strict=True
            )
            for rest, later in chances([*ids, token], depth - 1).items()
        }

    settings = {"max_tokens": 3, "temperature": 0.7, "top_k": top_k, "draft": draft}
    samples = [model.generate(PROMPT, seed=seed, **settings) for seed in range(runs)]
    counts, expected = Counter(tuple(ids_of(each)) for each in samples), chances(PROMPT, 3)
    assert set(counts) <= set(expected)
    chi_squared = sum(
        (counts[ids] - runs * chance) ** 2 / (runs * chance) for ids, chance in expected.items()
    )
    assert chi_squared < 54.1  # the 99.9th percentile for 26 degrees of freedom
    assert 0.25 < sum(each.accepted for each in samples) / sum(each.drafted for each in samples) < 0.75


@pytest.mark.parametrize("settings", [{"temperature": 1}, {"temperature": 0.5, "top_p": 0.8}], ids=str)
def test_a_seed_gives_the_same_sample_with_any_draft(model, draft, proposals, settings):
    runs = [
        ids_of(model.generate(PROMPT, max_tokens=60, seed=3, **settings, **keywords))
        for keywords in ({}, {"draft": draft}, {"prompt_lookup": True})
    ]
    assert runs[0] == runs[1] == runs[2]


def with_tokenizer(artifact, folder, backend):
    shutil.copytree(artifact, folder)
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(folder / "tokenizer.json"))
    return folder


def test_a_draft_with_another_tokenizer(tiny, talker, tmp_path, proposals, monkeypatch):
    """The draft's tokenizer joins pairs of the target's tokens, so that new text changes its last token."""
    letters = [chr(0x100 + n) for n in range(VOCABULARY)]
    vocabulary, expected = {letter: n for n, letter in enumerate(letters)}, greedy(tiny(), PROMPT, 60)
    unused = sorted(set(range(VOCABULARY)) - {*PROMPT, *expected})
    pairs = list(dict.fromkeys((letters[a], letters[b]) for a, b in itertools.pairwise(expected)))[20::4]
    joined = {letter: n for letter, n in vocabulary.items() if n not in unused[: len(pairs)]}
    joined |= {"".join(pair): n for pair, n in zip(pairs, unused, strict=False)}
    backends = [
        tokenizers.Tokenizer(tokenizers.models.BPE(*each)) for each in [(vocabulary, []), (joined, pairs)]
    ]
    target, other = (with_tokenizer(talker, tmp_path / str(n), each) for n, each in enumerate(backends))

    with kvpass.load(target) as model:
        tokens = model.generate(PROMPT, max_tokens=60, draft=other)
        assert ids_of(tokens) == expected
    assert tokens.accepted > 15
    merged = 0
    for before, proposal in (each for each in proposals if each[1]):
        own = backends[1].encode(backends[0].decode(before)).ids
        text = backends[1].decode(greedy(tiny(), own, len(proposal)))
        assert backends[0].decode(proposal) == text[: len(proposal)]
        merged += len(own) < len(before)
    assert merged > 3


@pytest.mark.full
def test_distilgpt2_drafts_for_smollm2(compiled, proposals):
    target = compiled("HuggingFaceTB/SmolLM2-135M-Instruct", context=256, kv_dtype="f16")
    prompt = "Name the days of the week, and say what a café is."
    with kvpass.load(target) as model:
        tokens = model.generate(prompt, max_tokens=60, draft=compiled("distilbert/distilgpt2", devices=1))
        assert list(tokens) == list(model.generate(prompt, max_tokens=60))
    assert tokens.accepted >= 10


def test_prompt_lookup(tiny, model, proposals):
    tokens = model.generate([5], max_tokens=90, prompt_lookup=True)
    assert ids_of(tokens) == greedy(tiny(), [5], 90)
    assert 0 < tokens.accepted < tokens.drafted


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 9, 2, 4, 1, 2], [3, 9, 2, 4]),
        ([2, 3, 2, 4, 5, 2], [4, 5, 2, 4]),
        ([7, 7], [7, 7, 7, 7]),
    ],
)
def test_lookup_copies_from_the_longest_match_and_then_the_latest(tokens, expected):
    assert PromptLookup().draft(tokens, 4) == expected


class Oracle:
    """Right where `is_right` says. Counts the steps that it is asked for."""

    def __init__(self, step_cost, is_right):
        self.step_cost, self.is_right, self.steps = step_cost, is_right, 0

    def draft(self, tokens, steps):
        self.steps += steps
        return [int(self.is_right(len(tokens) + at)) for at in range(steps)]

    def cost_per_token(self, count):
        """In decode steps, if each further token in a call costs 0.1, and a call with several 0.1 more."""
        speculation, tokens, cost = Speculation(self, lambda token: True), [], 0
        while len(tokens) < count:
            proposal = speculation.propose(tokens, count - len(tokens) - 1)
            accepted = [*proposal, 0].index(0)
            speculation.update(len(proposal), accepted)
            tokens += [1] * (accepted + 1)
            cost += 1 + 0.1 * bool(proposal) + 0.1 * len(proposal)
        return (cost + self.steps * self.step_cost) / count


@pytest.mark.parametrize("step_cost", [0, 0.08, 0.4, 1.2])
@pytest.mark.parametrize("rate", [0, 0.1, 0.3, 0.5])
def test_a_poor_draft_is_given_up(step_cost, rate):
    is_right = np.random.default_rng(0).random(200) < rate
    assert Oracle(step_cost, is_right.__getitem__).cost_per_token(100) <= 1.1


@pytest.mark.parametrize(("step_cost", "read"), [(0.05, 90), (0.1, 72), (0.4, 64)])
def test_a_costly_draft_reads_only_the_end_of_a_long_prompt(draft, step_cost, read, calls):
    DraftModel(draft.cache, None, 101, step_cost, draft).draft([5] * 90, 1)
    assert list(map(len, calls)) == [read]


def test_drafts_grow_long_again_once_they_are_right():
    assert Oracle(0.08, lambda at: True).cost_per_token(400) < 0.3
    assert Oracle(0.08, lambda at: at > 200).cost_per_token(400) < 0.75


def test_the_command_reports_acceptance(tiny, talker, capsys):
    for flags in (["--draft", talker], ["--prompt-lookup"]):
        status, out, err = run_kvpass(
            capsys, "generate", talker, "--prompt-ids", 5, "--max-tokens", 90, *flags
        )
        assert (status, list(map(int, out.split()))) == (0, greedy(tiny(), [5], 90))
        assert re.search(r"acceptance: [1-9]\d* of \d+ drafted", err)


def test_refusals_leave_the_slots_free(model, draft, monkeypatch):
    with pytest.raises(kvpass.KVPassError, match="choose one"):
        model.generate([1], draft=draft, prompt_lookup=True)
    with pytest.raises(kvpass.KVPassError, match="not a kvpass artifact"):
        model.generate([1], draft="no/such/folder")
    without_a_slot = draft.generate([1], max_tokens=3, draft=draft)
    assert len(list(without_a_slot)) == 3 and not without_a_slot.drafted
    assert len(list(draft.generate([1], max_tokens=3))) == 3
