import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

import kvpass
from kvpass.runtime.text.answer import Answer
from support.texts import with_text_of, with_words
from support.tiny_models import VOCABULARY, changed_copy, load_reference, reference_logits, save_tiny_model


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long sweeps")
    parser.addoption(
        "--update-manual", action="store_true", help="have the sweep of model types write its table"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def private_export_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVPASS_CACHE", str(tmp_path / "export-cache"))


@pytest.fixture(autouse=True)
def restored_logging():
    """A command points the package's log at the stderr of the test that runs it."""
    yield
    logger = logging.getLogger("kvpass")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """made_once(name, arguments, fill) is a folder that the first of the test processes to need it fills."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def make(name, arguments, fill):
        folder = root / f"{name}-{hashlib.sha256(repr(arguments).encode()).hexdigest()[:12]}"
        with folder.with_suffix(".done").open("a") as done:
            fcntl.flock(done, fcntl.LOCK_EX)
            if not os.fstat(done.fileno()).st_size:
                fill(folder)
                done.write("yes")
        return folder

    return make


@pytest.fixture(scope="session")
def tiny(made_once):
    """tiny("qwen3", head_dim=16) is a checkpoint folder that tests share, and must not change."""

    def make(model_type="llama", **config):
        save = partial(save_tiny_model, model_type=model_type, **config)
        return made_once(model_type, sorted(config.items()), save)

    return make


@pytest.fixture(scope="session")
def changed(made_once):
    """changed(checkpoint, edit) is a shared copy, whose tensors the function `edit` has changed."""

    def make(checkpoint, change):
        return made_once(change.__name__, checkpoint, lambda folder: changed_copy(checkpoint, folder, change))

    return make


@pytest.fixture(scope="session")
def compiled(made_once):
    """compiled(model, devices=2) is an artifact that tests share. Its cache is f32 unless they say."""

    def make(model, **options):
        options = {"kv_dtype": "f32", **options}
        export = partial(kvpass.export_model, model, **options)
        return made_once("artifact", (model, sorted(options.items())), export)

    return make


@pytest.fixture(scope="session")
def talking(tiny, made_once):
    """tiny() with a tokenizer of the words w0 to w100, and a chat template."""
    return made_once("talking", (), partial(with_words, tiny(), words=[f"w{n}" for n in range(VOCABULARY)]))


@pytest.fixture(scope="session")
def talker(talking, compiled):
    return compiled(talking, max_sequences=3)


@pytest.fixture(scope="session")
def talker_logits(tiny):
    """transformers', for the tokens 0 to 41."""
    return reference_logits(load_reference(tiny()), list(range(42)))


@pytest.fixture(scope="session")
def for_bytes(tiny):
    return tiny(vocab_size=272, num_hidden_layers=1, max_position_embeddings=2048)


@pytest.fixture
def speaking(for_bytes, compiled, tmp_path):
    """speaking(tokenizer) is a loaded model with that tokenizer. `edit` may change the checkpoint first."""
    with ExitStack() as stack:

        def load(tokenizer=None, edit=lambda folder: None, sizes=None, **trust):
            own = Path(tempfile.mkdtemp(dir=tmp_path))
            checkpoint = shutil.copytree(for_bytes, own / "checkpoint")
            if tokenizer is not None:
                tokenizer.save_pretrained(checkpoint)
            edit(checkpoint)
            artifact = with_text_of(checkpoint, compiled(for_bytes), own / "artifact", **trust)
            return stack.enter_context(kvpass.load(artifact, threads=1, **sizes or {}))

        yield load


@pytest.fixture
def script(monkeypatch):
    """After script(ids), every answer's logits favour those tokens in turn, for as long as they last."""
    choose, wanted = Answer.choose, []

    def favouring(answer, row):
        row = row.copy()
        row[wanted[len(answer.ids) :][:1]] += 1000
        return choose(answer, row)

    def set_script(ids):
        wanted[:] = ids
        monkeypatch.setattr(Answer, "choose", favouring)
        monkeypatch.setattr(Answer, "needs_logits", True)

    return set_script
