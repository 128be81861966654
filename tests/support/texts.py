"""Tokenizers for tiny models, and what transformers generates."""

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
