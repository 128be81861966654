"""Text, tokenizers for tiny models, and what transformers generates."""

import shutil
from dataclasses import replace

import tokenizers
import torch
import transformers

from kvpass.artifact.manifest import read_manifest
from kvpass.frontend.find_checkpoint import find_checkpoint
from kvpass.frontend.hf_model import load_model
from kvpass.frontend.text import load_text_format
from kvpass.frontend.text_files import save_text_files
from support.tiny_models import load_reference

# A user's turn ends with w7, and an answer with w8.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %} {{ message.content }}"
    "{{ ' w8' if message.role == 'assistant' else ' w7' if message.role == 'user' }}{% endfor %}"
)

PASSAGE = """\
The town stands where the river leaves the hills, and for most of its history it lived by the
bridge. Farmers from the upper valley paid a toll to bring their sheep across, and merchants from
the coast paid another to take salt and cloth the other way. The money built a church, a market hall
and a school, all of the same grey stone.

When the railway came, it followed the far bank and never crossed. Within ten years the market had
moved to the new station, four miles downstream, and half the shops in the high street had closed.
Young people left to work in the factories, and those who stayed went back to keeping bees and
mending nets. A visitor of that time wrote that he had walked from one end of the place to the other
without meeting anybody but a dog.

It was this neglect that saved it. Nobody could afford to pull down the old houses, so they were
still there when painters discovered them, and after the painters came the tourists. Today the
bridge is closed to traffic, the school is a museum, and there are more beds in the hotels than
there are people on the list of voters. In summer the streets are crowded from morning until night.
In winter, when the river is high and the fog lies over the meadows, it is easy to imagine that
nothing has changed at all, and that the next sound will be hooves on stone.
"""


def with_words(checkpoint, folder, words, template=TEMPLATE):
    """A copy of the checkpoint with a tokenizer whose token n is words[n]."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=words[-1], chat_template=template
    ).save_pretrained(folder)
    return folder


def greedy(folder, ids, count):
    output = load_reference(folder).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return output[0, len(ids) :].tolist()


def byte_tokenizer(*specials, ordinary=(), **settings):
    """A token for each byte, and then the added ones."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    backend.add_tokens(list(ordinary))
    return transformers.TokenizersBackend(tokenizer_object=backend, **settings)


def with_tokenizer(checkpoint, folder, tokenizer):
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    tokenizer.save_pretrained(folder)
    return folder


def with_text_of(checkpoint, artifact, folder, **trust):
    """A copy of an artifact, with the text files and settings that an export of `checkpoint` would have."""
    found = find_checkpoint(checkpoint, **trust)
    model, manifest = load_model(found), read_manifest(artifact)
    compiled = [name for name in manifest.files if name.startswith(("model.", "vision."))]
    folder.mkdir()
    for name in compiled:
        shutil.copy(artifact / name, folder)
    text = load_text_format(found, model.config)
    settings = save_text_files(found, text, model, folder)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    source = replace(manifest.source, model=str(checkpoint), identity=found.identity())
    replace(manifest, source=source, text=settings, files=sizes, checksums={}, warnings=text.warnings).write(
        folder
    )
    return folder
