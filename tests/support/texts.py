"""Text, tokenizers for tiny models, and what transformers generates."""

import shutil

import tokenizers
import torch
import transformers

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
