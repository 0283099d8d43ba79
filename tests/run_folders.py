"""Run folders that are written by hand, for what reads them."""

import json
from pathlib import Path


def written_run(name, lines, seed=0, **settings):
    """``settings`` have ``_`` for the dot in a name. Each line gets any counters that it lacks."""
    (folder := Path(name)).mkdir(parents=True)
    settings = {"TrainerConfig.random_seed": seed} | {key.replace("_", ".", 1): each for key, each in settings.items()}
    (folder / "config.gin").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    (folder / "settings.json").write_text(json.dumps({"settings": settings}))
    counted = ({"iteration": n, "env_steps": 10_000 * n, "seconds": n / 2} | line for n, line in enumerate(lines, 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in counted))
    return folder


def written_seeds(name, scores, **settings):
    """A folder of seeds, whose returns rise to those scores."""
    for seed, score in enumerate(scores):
        lines = [{"return": score * step / 4, "vitals/kl": 0.01, "vitals/entropy": 1 / step} for step in range(1, 5)]
        written_run(f"{name}/seed-{seed}", lines, seed, **settings)
    return name
