"""Every causal and image-text type in the installed transformers matches it, or is refused.

With `--update-manual`, each type that runs writes its outcome into docs/models.md.
"""

import shutil

import pytest
import transformers

from support.shrinking import tiny_config
from support.sweep import MODEL_TYPES, module_kinds, outcome_of
from support.sweep_table import MANUAL, MATCHES, decoder_counts, read_table, record, with_table


def listed():
    return read_table(MANUAL.read_text(encoding="utf-8"))


@pytest.mark.full
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_type(model_type, tmp_path, request):
    outcome = outcome_of(model_type, tmp_path)
    shutil.rmtree(tmp_path)
    if request.config.getoption("--update-manual"):
        record(model_type, outcome, MODEL_TYPES)
    assert outcome == listed().get(model_type)


@pytest.mark.full
def test_shrinking_keeps_every_kind_of_module():
    lost = {}
    for model_type in (name for name, outcome in listed().items() if outcome == MATCHES):
        try:
            whole = module_kinds(transformers.AutoConfig.for_model(model_type))
        except (TypeError, ValueError, KeyError, AttributeError):  # the class's defaults make no model
            continue
        lost[model_type] = whole - module_kinds(tiny_config(model_type))
    assert len(lost) > 150 and not {name: kinds for name, kinds in lost.items() if kinds}


def test_the_manual_has_every_type_and_most_match():
    manual, outcomes = MANUAL.read_text(encoding="utf-8"), listed()
    assert sorted(outcomes) == MODEL_TYPES and with_table(manual, outcomes) == manual
    matching, _, tried = decoder_counts(outcomes)
    assert matching >= 0.85 * tried
