import functools
import logging

import pytest

import kvpass
from support.tiny_models import save_tiny_model


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long sweeps")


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


def _once_per_arguments(function):
    results = {}

    @functools.wraps(function)
    def cached(*arguments, **keywords):
        key = repr((arguments, sorted(keywords.items())))
        if key not in results:
            results[key] = function(*arguments, **keywords)
        return results[key]

    return cached


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("qwen3", head_dim=16) is a checkpoint folder that tests share, and must not change."""

    @_once_per_arguments
    def make(model_type="llama", **config):
        return save_tiny_model(tmp_path_factory.mktemp(model_type), model_type, **config)

    return make


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """compiled(model, devices=2) is an artifact that tests share. Its cache is f32 unless they say."""

    @_once_per_arguments
    def make(model, **options):
        folder = tmp_path_factory.mktemp("artifact")
        return kvpass.export_model(model, folder, **{"kv_dtype": "f32", **options})

    return make
