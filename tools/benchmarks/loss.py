"""How far a system's predictions are from the f32 model's, on one fixed text."""

from pathlib import Path

import numpy as np
from prompts import MIXED, REWRITE

ANSWER_TOKENS = 160


def reference_for(checkpoint: Path, stored: Path) -> tuple[list[list[int]], np.ndarray]:
    """The fixed prompts with the f32 model's own sampled answers, and its logits for all of their tokens."""
    if not stored.exists():
        import torch
        import transformers

        transformers.set_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        chats = [[{"role": "user", "content": prompt}] for prompt in (*MIXED, REWRITE)]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        limits = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
        rows = model.generate(**batch, **limits, do_sample=True, temperature=0.7)
        texts = [
            row[int((mask == 0).sum()) :] for row, mask in zip(rows, batch["attention_mask"], strict=True)
        ]
        with torch.no_grad():
            logits = torch.cat([model(text[None]).logits[0] for text in texts])
        partial = stored.with_suffix(".partial.npz")
        np.savez(partial, ids=torch.cat(texts), lengths=list(map(len, texts)), logits=logits)
        partial.replace(stored)
    with np.load(stored) as file:
        return [each.tolist() for each in np.split(file["ids"], file["lengths"].cumsum()[:-1])], file[
            "logits"
        ]


def mean_kl(reference: np.ndarray, logits: np.ndarray) -> float:
    def log_softmax(row: np.ndarray) -> np.ndarray:
        lowered = row.astype(np.float64) - row.max()
        return lowered - np.log(np.exp(lowered).sum())

    rows = zip(map(log_softmax, reference), map(log_softmax, logits), strict=True)
    return float(np.mean([np.exp(expected) @ (expected - own) for expected, own in rows]))
