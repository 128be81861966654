"""lm-eval, fetched from the package index, scores a model alike through the server and `kvpass.hf`."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
import transformers

from support.serving import NAME, as_command
from support.texts import PASSAGE
from support.tiny_models import load_reference

pytestmark = pytest.mark.full

PROGRAM = """
import json, sys
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from kvpass.hf import KVPassModelForCausalLM

artifact, name, url, tasks = sys.argv[1:]
model = KVPassModelForCausalLM.from_pretrained(artifact, threads=1)
served = {"model": name, "base_url": url, "tokenizer": artifact, "max_length": 2048}
scorers = [
    {"model": HFLM(pretrained=model, tokenizer=artifact, backend="causal", batch_size=2)},
    {"model": "local-completions", "model_args": served, "batch_size": 2},
]
manager = TaskManager(include_path=tasks, include_defaults=False)
results = [lm_eval.simple_evaluate(**each, tasks=["passage"], task_manager=manager) for each in scorers]
print(json.dumps([each["results"]["passage"]["byte_perplexity,none"] for each in results]))
"""


def install_lm_eval(folder):
    """In an environment of its own, which sees this one's packages too."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin" / "python",
        "install",
        "--quiet",
        "--no-compile",
    ]
    constraints = Path(__file__).parents[2] / "tools" / "constraints.txt"
    subprocess.run([*pip, "--constraint", constraints, "lm-eval[api]==0.4.13"], check=True)


def test_local_completions_gives_the_perplexity_of_kvpass_hf(for_bytes, chatting, made_once, tmp_path):
    texts = PASSAGE.split("\n\n")
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in texts))
    task = {
        "task": "passage",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "texts.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "byte_perplexity"}],
    }
    (tmp_path / "passage.yaml").write_text(json.dumps(task))
    python = made_once("lm-eval", (), install_lm_eval) / "bin" / "python"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
    with as_command(chatting) as (_, server):
        command = [python, "-c", PROGRAM, chatting, NAME, f"{server.url}/v1/completions", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | offline)
    assert done.returncode == 0, done.stderr

    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(chatting), load_reference(for_bytes)
    rows = [torch.tensor([[tokenizer.eos_token_id, *tokenizer(each)["input_ids"]]]) for each in texts]
    total = sum(reference(row, labels=row).loss.detach() * (row.numel() - 1) for row in rows)
    expected = (total / len("".join(texts).encode())).exp().item()
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx([expected] * 2, rel=1e-4)
