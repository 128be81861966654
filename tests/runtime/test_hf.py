import pytest
import torch
import transformers

import kvpass
from kvpass.hf import KVPassModelForCausalLM
from support.matching import TINY_BOUND
from support.texts import byte_tokenizer
from support.tiny_models import load_reference, random_ids

IDS = torch.tensor([random_ids(9)])
PADDED = {
    "input_ids": torch.tensor([random_ids(9, seed) for seed in range(3)]),
    "attention_mask": torch.tensor([[0] * padding + [1] * (9 - padding) for padding in (0, 8, 3)]),
}


@pytest.fixture
def model(talker):
    loaded = KVPassModelForCausalLM.from_pretrained(talker)
    yield loaded
    loaded.close()


@pytest.fixture(scope="module")
def reference(talking):
    return load_reference(talking)


@pytest.mark.parametrize(
    "keywords",
    [
        {"input_ids": IDS},
        {"input_ids": IDS, "use_cache": False},
        {"input_ids": IDS, "do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3},
        {"input_ids": IDS, "num_beams": 3, "num_return_sequences": 2},
        {"input_ids": IDS, "prompt_lookup_num_tokens": 3},
        {"input_ids": IDS, "prefill_chunk_size": 4},
        PADDED,
        {"input_ids": IDS, "num_beams": 5, "length_penalty": 0.5},  # more than the slots
    ],
    ids=lambda keywords: list(keywords)[-1],
)
def test_generate_gives_transformers_tokens(model, reference, keywords):
    outputs = []
    for each in (model, reference):
        torch.manual_seed(0)
        outputs.append(each.generate(**keywords, max_new_tokens=40).tolist())
    assert outputs[0] == outputs[1]


def test_each_token_runs_once_and_rows_share_calls(model, calls):
    model.generate(**PADDED, max_new_tokens=4)
    assert list(map(len, calls)) == [16, 3, 3, 3]


def test_a_loop_of_ones_own(model, reference):
    first = model(IDS[:, :5])
    model(IDS.flip(1))  # takes the slot meanwhile
    logits = torch.cat([first.logits, model(IDS[:, 5:], cache=first.cache).logits], 1)
    torch.testing.assert_close(logits, reference(IDS).logits, rtol=0, atol=TINY_BOUND)


def test_pipelines_and_streamers(model, reference, talker):
    tokenizer = transformers.AutoTokenizer.from_pretrained(talker)
    settings = {"max_new_tokens": 8, "do_sample": False}
    own, expected = (
        transformers.pipeline("text-generation", model=each, tokenizer=tokenizer)
        for each in (model, reference)
    )
    for prompt in ("w3 w4", [{"role": "user", "content": "w3 w4"}]):
        assert own(prompt, **settings) == expected(prompt, **settings)

    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    model.generate(IDS, streamer=streamer, **settings)
    assert "".join(streamer) == tokenizer.decode(reference.generate(IDS, **settings)[0, 9:])


def test_the_artifacts_end_token_stops(talker, reference, ending_at):
    expected = reference.generate(IDS, max_new_tokens=6)[0, 9:].tolist()
    model = KVPassModelForCausalLM.from_pretrained(ending_at(talker, expected[-1]))
    tokens = model.generate(IDS, max_new_tokens=20)[0, 9:].tolist()
    assert tokens == expected[: expected.index(expected[-1]) + 1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_new_tokens": 100}, "context of 96 tokens is full"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states cannot"),
        ({"position_ids": torch.arange(9)[None] + 1}, "position_ids cannot"),
    ],
)
def test_refusals(model, keywords, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        model.generate(IDS, **{"max_new_tokens": 2} | keywords)


def test_another_models_cache_is_refused(model, reference):
    with pytest.raises(kvpass.KVPassError, match="another model's"):
        model(IDS, cache=reference(IDS).cache)


def test_a_batch_larger_than_the_slots_queues_and_runs_each_token_once(model, reference, calls):
    ids = torch.tensor([[row, *random_ids(8, row)] for row in range(5)])
    assert (
        model.generate(ids, max_new_tokens=5).tolist() == reference.generate(ids, max_new_tokens=5).tolist()
    )
    assert sum(map(len, calls)) == 5 * (9 + 4) and max(len(set(each)) for each in calls) == 3


def test_rows_that_the_cache_cannot_hold_together(for_bytes, compiled):
    ids = torch.tensor([random_ids(300, row) for row in range(4)])
    artifact, sizes = compiled(for_bytes), {"context": 512, "max_sequences": 3}
    with kvpass.load(artifact, context=512, threads=1) as one:
        model = KVPassModelForCausalLM.from_pretrained(artifact, cache_memory=one.cache_bytes[0], **sizes)
    torch.testing.assert_close(
        model(ids).logits, load_reference(for_bytes)(ids).logits, rtol=0, atol=TINY_BOUND
    )


def test_labels_give_transformers_loss(model, reference):
    mask = PADDED["attention_mask"].flip(1)
    inputs = {"input_ids": PADDED["input_ids"], "attention_mask": mask}
    labels = PADDED["input_ids"].masked_fill(mask == 0, -100)
    own, expected = (each(**inputs, labels=labels).loss for each in (model, reference))
    torch.testing.assert_close(own, expected, rtol=0, atol=TINY_BOUND)
    with pytest.raises(kvpass.KVPassError, match="labels must be token ids"):
        model(IDS, labels=IDS + 200)


def test_stop_strings(for_bytes, speaking):
    model, reference = (
        KVPassModelForCausalLM(speaking(tokenizer := byte_tokenizer())),
        load_reference(for_bytes),
    )
    plain = reference.generate(IDS, max_new_tokens=40)[0, 9:].tolist()
    at = next(at for at in range(2, 38) if max(plain[at : at + 2]) < 94)  # printable
    settings = {"stop_strings": [tokenizer.decode(plain[at : at + 2])], "max_new_tokens": 40}
    expected = reference.generate(IDS, tokenizer=tokenizer, **settings).tolist()
    assert model.generate(IDS, **settings).tolist() == expected and len(expected[0]) < 49
    assert model.generate(IDS, tokenizer=tokenizer, **settings).tolist() == expected


def test_the_usual_keywords_of_from_pretrained(talker):
    model = KVPassModelForCausalLM.from_pretrained(talker, dtype="auto", device_map="cpu")
    assert model(IDS).logits.dtype == torch.float32
    for keywords in ({"dtype": torch.float16}, {"device_map": "cuda:0"}):
        with pytest.raises(kvpass.KVPassError, match=f"{next(iter(keywords))} must be"):
            KVPassModelForCausalLM.from_pretrained(talker, **keywords)
