"""What a job costs each engine, and the rate that the machine allows kvpass."""

import json
from pathlib import Path

from jobs import Job
from systems import folder_of
from untrained import WIDE_MODELS

from kvpass.artifact.manifest import read_manifest
from kvpass.bench.machine import Machine
from kvpass.bench.timing import prefill_operations, step_bytes

_SKIPPING_THE_LAST_MLP = ("llama.cpp", "llama-bench")  # for the tokens whose logits are not wanted


class Limits:
    def __init__(self, model: str, artifact: Path, threads: int) -> None:
        self._manifest = read_manifest(artifact)
        self._machine = Machine(self._manifest.target.kernels or self._manifest.target.arch, threads)
        self._config = json.loads((folder_of(model) / "config.json").read_text())
        self._is_cut = model in WIDE_MODELS
        self.product = self._manifest.options["activations"]

    def peak_arithmetic(self) -> float:
        return self._machine.peak_arithmetic(self.product)

    def bandwidth(self) -> float:
        return self._machine.bandwidth()

    def operations(self, tokens: int) -> int:
        return prefill_operations(self._manifest, tokens)

    def step_bytes(self, depth: int) -> int:
        return step_bytes(self._manifest, depth)

    def ceiling(self, job: Job) -> float:
        """Tokens a second, just now. Memory limits a decode step, and arithmetic a prefill."""
        if job.steps:
            return self.bandwidth() / self.step_bytes(job.tokens + job.steps // 2)
        return self.peak_arithmetic() * job.tokens / self.operations(job.tokens)

    def credit(self, kind: str, job: Job) -> float:
        """A peer's operations over ours, in a model of a few layers.

        Engines skip more or less of the last layer for a prompt's earlier tokens. That is little of a whole
        model, and much of two layers, so there a peer's rate is multiplied by this.
        """
        if job.steps or not self._is_cut:
            return 1.0
        config = self._config
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        queries, keys = (
            config["head_dim"] * config[f"num_{each}_heads"] for each in ("attention", "key_value")
        )
        mlp = 3 * hidden * config["intermediate_size"]
        if experts := config.get("num_experts"):
            mlp = hidden * (3 * config["num_experts_per_tok"] * config["moe_intermediate_size"] + experts)
        attention = 2 * hidden * (queries + keys) + queries * (job.tokens + 1)
        for_each_token = layers * attention + (layers - (kind in _SKIPPING_THE_LAST_MLP)) * mlp
        return 2 * job.tokens * for_each_token / self.operations(job.tokens)
