"""Vision-language models against transformers."""

import base64
import gzip
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

import kvpass
from support.commands import run_kvpass
from support.matching import TINY_BOUND
from support.texts import byte_tokenizer
from support.tiny_models import DEFAULTS, VOCABULARY, randomise

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{% for part in messages[0]['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }} {% endfor %}w9"
)


def picture(path, size, colour="red"):
    image = Image.new("RGBA", size, (0, 0, 0, 0))
    ImageDraw.Draw(image).ellipse(
        [size[0] * 0.4, size[1] * 0.1, size[0] * 0.4 + size[1] * 0.8, size[1] * 0.9], fill=colour
    )
    image.save(path)
    return path


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, image_token = tmp_path_factory.mktemp("llava"), VOCABULARY - 1
    words = {f"w{number}": number for number in range(image_token)} | {"<image>": image_token}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24}),
        transformers.TokenizersBackend(
            tokenizer_object=backend, extra_special_tokens={"image_token": "<image>"}
        ),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    tower = {"hidden_size": 20, "intermediate_size": 30, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 24, "patch_size": 8, **tower},
        text_config={"model_type": "llama", **DEFAULTS},
        image_token_index=image_token,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    randomise(model, 0)
    model.save_pretrained(folder)
    return folder


def transformers_answer(checkpoint, text, images, count):
    """The greedy tokens, and the logits of the first."""
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager"
    )
    content = [
        *({"type": "image", "image": Image.open(each)} for each in images),
        {"type": "text", "text": text},
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    done = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    ends = np.atleast_1d(model.generation_config.eos_token_id)
    ids = [token for token in done.sequences[0, inputs["input_ids"].shape[1] :].tolist() if token not in ends]
    return ids, done.logits[0][0].numpy(), processor.decode(ids)


@pytest.mark.parametrize(
    "options",
    [{"devices": 2}, pytest.param({"kv_repeat": 3, "no_kernels": True}, marks=pytest.mark.full)],
    ids=str,
)
@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_tiny_llava(llava, compiled, tmp_path, options, count):
    images = [picture(tmp_path / f"{colour}.png", (50, 30), colour) for colour in ("red", "blue")[:count]]
    expected, logits, _ = transformers_answer(llava, "w5 w7 w8", images, 12)
    with kvpass.load(compiled(llava, **options)) as model:
        assert [token.id for token in model.generate("w5 w7 w8", image=images, max_tokens=12)] == expected
        if images:
            with model.new_sequence() as sequence:
                own = sequence.extend(model.prompt_ids("w5 w7 w8", False, images))
            np.testing.assert_allclose(own, logits, rtol=0, atol=TINY_BOUND)


def test_images_in_a_batch_share_pages_only_if_they_are_alike(llava, compiled, tmp_path):
    images = [
        picture(tmp_path / f"{at}.png", (50, 30), each) for at, each in enumerate(["red", "blue", "red"])
    ]
    with kvpass.load(compiled(llava, devices=2), max_sequences=2) as model:
        answers = [
            model.generate("w5 w7 w8", image=each, max_tokens=12, prompt_lookup=True) for each in images
        ]
        for answer in answers:
            answer.start()
        for answer, image in zip(answers, images, strict=True):
            assert [token.id for token in answer] == transformers_answer(llava, "w5 w7 w8", [image], 12)[0]
        assert answers[2].cached_tokens == model.prompt_length("w5 w7 w8", False, images[2]) - 1


def test_the_tower_has_no_cache_and_verify_checks_it(llava, compiled, capsys):
    folder = compiled(llava, devices=2)
    with kvpass.load(folder) as model:
        assert model.cache_bytes == list(kvpass.plan(llava, devices=2, kv_dtype="f32").cache_bytes)
    status, report, _ = run_kvpass(capsys, "verify", folder)
    assert status == 0 and "after an image" in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "w1", "--image", "absent.png"], "cannot read the image absent.png: No such file"),
        (["--prompt", "w1", "--image", "text.png"], "cannot read the image text.png"),
        (["--prompt", "<image> <image>", "--image", "a.png"], "<image> 2 times, for 1 images"),
        (["--prompt-ids", "1", "--image", "a.png"], "must be text"),
        (["--prompt", "w1", "--image", "a.png", "--prompt-cache", "c"], "takes no --image"),
        (["--prompt", "w1 " * 90, "--image", "a.png"], "context of 96 tokens is full"),
    ],
)
def test_bad_prompts(llava, compiled, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    picture("a.png", (50, 30))
    (tmp_path / "text.png").write_text("not an image")
    status, _, error = run_kvpass(capsys, "generate", compiled(llava, devices=2), *flags)
    assert status == 2 and message in error


def test_a_model_that_has_lost_its_folder_takes_an_image(llava, compiled, tmp_path):
    images = [picture(tmp_path / "a.png", (50, 30))]
    with kvpass.load(shutil.copytree(compiled(llava, devices=2), tmp_path / "artifact")) as model:
        shutil.rmtree(tmp_path / "artifact")
        found = [token.id for token in model.generate("w5", image=images, max_tokens=6)]
    assert found == transformers_answer(llava, "w5", images, 6)[0]


def test_a_tiny_smolvlm_whose_prompt_has_control_tokens(tmp_path):
    controls = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    tokenizer, folder = byte_tokenizer(*controls), tmp_path / "checkpoint"
    tower = {"hidden_size": 20, "intermediate_size": 30, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "llama", **DEFAULTS, "vocab_size": 260, "num_hidden_layers": 1}
    config = transformers.SmolVLMConfig(
        vision_config={"image_size": 32, "patch_size": 8, **tower},
        text_config=text,
        image_token_id=256,
        pad_token_id=None,
    )
    randomise(reference := transformers.SmolVLMForConditionalGeneration(config).eval(), 0)
    sizes = {
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 32},
        "do_image_splitting": False,
    }
    for each in (reference, tokenizer, images := transformers.SmolVLMImageProcessorPil(**sizes)):
        each.save_pretrained(folder)
    (folder / "processor_config.json").write_text(
        '{"processor_class": "SmolVLMProcessor", "image_seq_len": 4}'
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE + "<end_of_utterance>"}))
    image = Image.open(picture(tmp_path / "a.png", (32, 32)))
    with kvpass.load(kvpass.export_model(folder, kv_dtype="f32")) as model, model.new_sequence() as sequence:
        ids = model.prompt_ids("a<image><end_of_utterance>", False, [image])
        logits = sequence.extend(ids)
    typed = tokenizer("<end_of_utterance> w9", split_special_tokens=True)["input_ids"]
    assert ids == [*tokenizer("a")["input_ids"], 257, 258, *[256] * 4, 257, *typed, 259]
    pixels = images([[image]], return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([ids]), pixel_values=pixels).logits[0, -1]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)


def test_a_text_model_takes_no_image(tiny, compiled):
    with kvpass.load(compiled(tiny())) as model, pytest.raises(kvpass.KVPassError, match="takes no image"):
        model.generate("text", image=Image.new("RGB", (8, 8)))


@pytest.fixture(scope="module")
def smolvlm_answer(tmp_path_factory):
    path = picture(tmp_path_factory.mktemp("image") / "wide.png", (400, 100))  # five tiles
    return path, transformers_answer(SMOLVLM, "What is in this image?", [path], 20)[2]


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--devices", 2], ["--kv-repeat", 3]], ids=str)
def test_smolvlm(smolvlm_answer, capsys, flags):
    path, expected = smolvlm_answer
    asking = ["--image", path, "--prompt", "What is in this image?", "--max-tokens", 20]
    status, answer, _ = run_kvpass(capsys, "generate", SMOLVLM, "--kv-dtype", "f32", *asking, *flags)
    assert (status, answer) == (0, expected + "\n") and "red" in answer.lower()


def test_the_server_takes_data_urls(llava, compiled, tmp_path):
    from support.serving import in_thread

    images = [picture(tmp_path / f"{colour}.png", (50, 30), colour) for colour in ("red", "blue")]
    urls = [f"data:image/png;base64,{base64.b64encode(each.read_bytes()).decode()}" for each in images]
    parts = [{"type": "image_url", "image_url": {"url": each}} for each in urls]
    with kvpass.load(compiled(llava, devices=2)) as model, in_thread(model) as server:
        answer = server.chat(
            [{"role": "user", "content": [*parts, {"type": "text", "text": "w5 w7"}]}], max_tokens=12
        )
    assert (
        answer.choices[0].message.content.split()
        == transformers_answer(llava, "w5 w7", images, 12)[2].split()
    )


@pytest.mark.full
def test_the_tower_is_rebuilt_from_ir_that_is_named_after_it(llava, compiled, tmp_path, capsys):
    folder = shutil.copytree(compiled(llava), tmp_path / "artifact")
    text = gzip.decompress((folder / "vision.mlir.gz").read_bytes()) + b"// edited\n"
    (tmp_path / "vision.mlir").write_bytes(text)
    assert run_kvpass(capsys, "rebuild", folder, "--ir", tmp_path / "vision.mlir")[0] == 0
    assert gzip.decompress((folder / "vision.mlir.gz").read_bytes()) == text
    assert run_kvpass(capsys, "verify", folder)[0] == 0
