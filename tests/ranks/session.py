"""session.py ARTIFACT FOLDER, under mpiexec: uses a model in every way, and saves what came of it."""

import sys
from pathlib import Path

import numpy as np

import kvpass

artifact, folder = map(Path, sys.argv[1:])
ids, found = np.load(folder / "ids.npy").tolist(), {}

with kvpass.load(artifact, threads=1, max_sequences=3) as model:
    found["cache_bytes"] = model.cache_bytes
    with model.new_sequence() as sequence:
        runs = [ids[:19], ids[19:66], *([token] for token in ids[66:70])]
        found["phases"] = np.concatenate([sequence.extend(run, all_logits=True) for run in runs])
        sequence.save(folder / "saved")
        with sequence.fork() as other:
            other.truncate(67)
            found["forked"] = model.step([sequence, other], [ids[70], ids[67]])
    answers = [model.generate(ids[:70], max_tokens=6, prompt_lookup=each) for each in (False, True)]
    found["answers"] = [[token.id for token in answer] for answer in answers]
    found["cached_tokens"] = answers[1].cached_tokens
    found["drafted"] = [token.id for token in model.generate(ids[:70], max_tokens=6, draft=artifact)]

with kvpass.load(artifact, threads=1, max_sequences=len(ids)) as model:  # enough to be cut into groups
    sequences = [model.new_sequence() for _ in ids]
    model.step(sequences, ids)
    found["pairs"] = model.step(sequences, ids[::-1])

with kvpass.load(artifact, threads=1) as model, model.restore(folder / "saved") as sequence:
    found["restored"] = sequence.extend(ids[70:74], all_logits=True)

np.savez(folder / "found.npz", **found)
