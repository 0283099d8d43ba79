"""What the searches gain, each against its plain alternative at an equal budget."""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from alf_lite import Conf
from alf_lite.bin import play, train, tune
from alf_lite.tuning import OnlineTuneEnv
from alf_lite.tuning.record import Record


def quietly(command: ModuleType, *flags: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := command.main(flags):
            raise SystemExit(status)


def played(folder: Path, episodes: int) -> float:
    result = folder / "result.json"
    quietly(play, f"--root_dir={folder}", "--norender", f"--num_episodes={episodes}", f"--result_file={result}")
    return statistics.mean(json.loads(result.read_text())["returns"])


def architectures(seed: int, folder: Path) -> str:
    """The controller and random search, each with the conf's budget. A repeated architecture is evaluated once."""
    parts = []
    for name, mixins in (("controller", []), ("random", ["--conf=random_search"])):
        quietly(train, "--conf=ppo_architecture_search", *mixins, f"--seed={seed}", f"--root_dir={folder / name}")
        scores = [json.loads(line)["score"] for line in (folder / name / "evaluations.jsonl").read_text().splitlines()]
        last = json.loads((folder / name / "metrics.jsonl").read_text().splitlines()[-1])["return"]
        parts.append(f"{name}: best {max(scores):.4f} of {len(scores)} evaluations, mean of the last 50 {last:.4f}")
    return "; ".join(parts)


def online(seed: int, folder: Path) -> str:
    """The inner trainer's final return over 10 runs, steered and with its rate held."""
    quietly(train, "--conf=ppo_online_tune", f"--seed={seed}", f"--root_dir={folder}")
    with Conf("ppo_online_tune").applied(), contextlib.closing(OnlineTuneEnv(action_multipliers=[1])) as env:
        held = []
        for episode in range(10):
            env.reset(seed=100 * seed + episode)
            while not (step := env.step(np.zeros(1, int)))[2]:
                pass
            held.append(step[4]["return"])
    return f"steered {played(folder, 10):.1f}, held {statistics.mean(held):.1f}"


def population(seed: int, folder: Path) -> str:
    """The same four starting rates, with and without population-based training. This starts Ray."""
    parts = []
    for scheduler in ("pbt", None):
        root = folder / str(scheduler)
        flags = "--conf=pbt_cartpole", f"--seed={seed}", f"--conf_param=Sweep.scheduler={scheduler!r}"
        quietly(tune, *flags, f"--root_dir={root}")
        record = Record(root)
        scores = [round(record.trials[name].score or 0) for name in record.ranking("max")]
        parts.append(
            f"{scheduler}: training returns {scores}, best in play {played(root / record.ranking('max')[0], 20):.0f}"
        )
    return "; ".join(parts)


def main() -> None:
    comparisons = {each.__name__: each for each in (architectures, online, population)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    flags = parser.parse_args()
    torch.set_num_threads(1)
    for seed in flags.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{flags.comparison} seed {seed}: {comparisons[flags.comparison](seed, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
