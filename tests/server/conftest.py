from contextlib import ExitStack

import pytest

import kvpass
from support.chat_formats import plain
from support.serving import in_thread
from support.texts import with_text_of, with_tokenizer


@pytest.fixture(scope="session")
def chatting(for_bytes, compiled, made_once):
    """An artifact with a token for each byte, and a chat template that takes no tools."""
    checkpoint = made_once("chatting", (), lambda folder: with_tokenizer(for_bytes, folder, plain()))
    return made_once("chatter", (), lambda folder: with_text_of(checkpoint, compiled(for_bytes), folder))


@pytest.fixture
def alone(chatting):
    """The same model, outside the server."""
    with kvpass.load(chatting, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def server(chatting):
    with kvpass.load(chatting, threads=1, max_sequences=4) as model, in_thread(model) as connection:
        yield connection


@pytest.fixture
def serving(speaking):  # so that its models close last
    with ExitStack() as stack:
        yield lambda model, **keywords: stack.enter_context(in_thread(model, **keywords))
