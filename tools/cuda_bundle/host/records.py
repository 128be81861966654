"""What run.py gives each part, and where their figures go."""

import json
import os
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SETTINGS = json.loads((HERE / "settings.json").read_text())
ARTIFACTS, SCRATCH = (Path(os.environ[f"BUNDLE_{name}"]) for name in ("ARTIFACTS", "SCRATCH"))


def record(part: str, name: str, **figures: Any) -> None:
    """At once, as the part may be cut off."""
    with Path(os.environ["BUNDLE_RESULTS"]).open("a") as file:
        print(json.dumps({"part": part, "name": name, **figures}), file=file)
    shown = (f"{key} {f'{each:.4g}' if isinstance(each, float) else each}" for key, each in figures.items())
    print(f"{name}: {', '.join(shown)}", flush=True)
