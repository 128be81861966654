"""The scheduler on an engine whose next token depends on all that it reads through the page tables."""

import random
from types import SimpleNamespace

import numpy as np

from kvpass.artifact.manifest_parts import TextSettings
from kvpass.cache_spec import STATE_ENTRIES, STATE_POOL, Pool
from kvpass.runtime.arguments import ImageToken
from kvpass.runtime.cache.cache import Cache
from kvpass.runtime.decoding.drafters import PromptLookup
from kvpass.runtime.decoding.request import Request
from kvpass.runtime.decoding.scheduler import Scheduler
from kvpass.runtime.decoding.speculation import Speculation
from kvpass.runtime.device.batch import NotFiniteError
from kvpass.runtime.device.sizes import Sizes
from kvpass.runtime.generation import Generation
from kvpass.runtime.text.answer import Answer
from kvpass.runtime.text.options import Decoding

PAGE, WINDOW, VOCABULARY, BAD = 8, 5, 7, 99
POOLS = [Pool(0, PAGE), Pool(WINDOW, PAGE)]


def value_of(token):
    return token + int(token.embedding.sum()) if isinstance(token, ImageToken) else token


def next_token(everything, latest):
    return hash((*everything, *latest)) % VOCABULARY


def expected(prompt, count):
    text = list(map(value_of, prompt))
    for _ in range(count):
        text.append(next_token(text, text[-WINDOW:]))
    return text[len(prompt) :]


class FakeEngine:
    stages = None

    def __init__(self, pages):
        self.pools = [[[None] * PAGE for _ in range(count)] for count in pages[:2]]
        self.tables, self.calls = {}, []
        self.states = [None] * pages[2] if len(pages) > 2 else None  # each is all the tokens that made it

    def write_table(self, slot, pages):
        self.tables[slot] = pages

    def copy_page(self, pool, source, destination):
        self.pools[pool][destination] = list(self.pools[pool][source])

    def page(self, pool, slot, index):
        return self.pools[pool][self.tables[slot][pool][index // PAGE]]

    def advance(self, token, slot, index):
        running, *pairs = self.tables[slot][2]
        listed = dict(zip(pairs[::2], pairs[1::2], strict=True))
        assert len(pairs) < STATE_ENTRIES and len({running, *listed.values()}) == len(listed) + 1
        state = (*(self.states[listed.get(index, running)] if index else ()), value_of(token))
        assert list(state) == [self.page(0, slot, at)[at % PAGE] for at in range(index + 1)]
        self.states[running] = self.states[listed.get(index + 1, running)] = state

    def run(self, batch, greedy):
        self.calls.append(batch.slots)
        for token, slot, index in zip(batch.tokens, batch.slots, batch.indices, strict=True):
            for pool in range(len(POOLS)):
                self.page(pool, slot, index)[index % PAGE] = value_of(token)
            if self.states:
                self.advance(token, slot, index)
        if faulty := [slot for token, slot in zip(batch.tokens, batch.slots, strict=True) if token == BAD]:
            raise NotFiniteError(faulty)
        tokens = []
        for row in (batch.rows[each] for each in batch.wanted):
            slot, seen = batch.slots[row], range(batch.indices[row] + 1)
            tokens.append(
                next_token(
                    [self.page(0, slot, at)[at % PAGE] for at in seen],
                    [self.page(1, slot, at)[at % PAGE] for at in seen[-WINDOW:]],
                )
            )
        return np.array(tokens, int) if greedy else np.eye(VOCABULARY, dtype=np.float32)[tokens]


class Rig:
    def __init__(self, slots=4, pages=(400, 100), context=2000, state_pages=0):
        pages = [*pages, state_pages] if state_pages else pages
        manifest = SimpleNamespace(
            pools=[*POOLS, STATE_POOL][: len(pages)],
            states=[SimpleNamespace(layer=0)] * bool(state_pages),
            caches=[SimpleNamespace(layer=0)],
            page_bytes=[[1]] * len(pages),
            has_pages=True,
            chunk_tokens=512,
            work=SimpleNamespace(windows=[0, WINDOW]),
            interface=SimpleNamespace(vocab_size=100, logit_count=VOCABULARY),
        )
        self.engine = FakeEngine(pages)
        self.cache = Cache(self.engine, manifest, Sizes(context, slots, list(pages)))
        self.scheduler = Scheduler(self.cache)

    def answer(self, prompt, count, **settings):
        tokenizer = SimpleNamespace(settings=TextSettings([], {}, False), stream=lambda _: lambda _: "")
        return Answer(prompt, Decoding(count, **settings), tokenizer, VOCABULARY, is_chat=False)

    def ask(self, prompt, count, lookup=False, **settings):
        answer = self.answer(prompt, count, **settings)
        proposer = Speculation(PromptLookup(), lambda _: True) if lookup else None
        stream = Generation(Request(answer, proposer), self.scheduler, self.cache.lock, self)
        stream.start()
        return stream

    def assert_nothing_is_held(self):
        self.scheduler.sweep()
        assert self.cache.bytes_used == [0] and self.cache.has_free_slot


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def ids(stream):
    return [token.id for token in stream]
