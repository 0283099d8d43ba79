"""Train shipped confs on several seeds, and print the mean return of play for each."""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

from alf_lite import Conf
from alf_lite.algorithms import RandomAlgorithm
from alf_lite.bin import play, train
from alf_lite.environments import create_environment
from alf_lite.ops import devices
from alf_lite.training.evaluation import run_episodes


def measure(conf: str, seed: int, params: list[str], episodes: int, root_dir: Path) -> str:
    result_file = root_dir / "result.json"
    bindings = [f"--conf_param={param}" for param in params]
    with contextlib.redirect_stdout(io.StringIO()):
        status = train.main(
            [*(f"--conf={each}" for each in conf.split("+")), f"--seed={seed}", f"--root_dir={root_dir}", *bindings]
        )
        status = status or play.main(
            [f"--root_dir={root_dir}", "--norender", f"--num_episodes={episodes}", f"--result_file={result_file}"]
        )
    if status:
        raise SystemExit(status)
    result = json.loads(result_file.read_text())
    last = json.loads((root_dir / "metrics.jsonl").read_text().splitlines()[-1])
    result["return"] = [sum(each) if isinstance(each, list) else each for each in result.pop("returns")]
    means = [f"{name} {statistics.mean(values):.2f}" for name, values in result.items() if isinstance(values, list)]
    budget = f"{last['env_steps']} steps, {last['seconds']:.0f} s"
    return f"{' '.join([conf, *params])} seed {seed}: {', '.join(means)}; {budget}"


def measure_random(conf: str, seed: int, params: list[str], episodes: int) -> str:
    with (
        Conf(conf.split("+"), params).applied(),
        contextlib.closing(create_environment(seed=seed, batch_size=1)) as env,
    ):
        played = run_episodes(env, RandomAlgorithm(env.observation_spec(), env.action_spec()), 1.0, episodes)
    return f"{conf} seed {seed}, at random: return {statistics.mean(each.total_reward.sum() for each in played):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("confs", nargs="+", help="join mixins with +, as in impala_cartpole+ray")
    parser.add_argument("--env", help="the task, for a general conf")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--conf_param", action="append", default=[])
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--keep", type=Path, help="keep the run folders under this one")
    parser.add_argument("--random", action="store_true", help="do not train: play uniformly random actions")
    parser.add_argument("--bfloat16", action="store_true", help="mixed precision, emulated if the hardware lacks it")
    flags = parser.parse_args()
    if flags.env:
        flags.conf_param.append(f"create_environment.env_name={flags.env!r}")
    if flags.bfloat16:
        devices.has_bfloat16 = lambda device: True
        flags.conf_param.append("TrainerConfig.mixed_precision=True")
    with tempfile.TemporaryDirectory() as scratch:
        for conf in flags.confs:
            for seed in flags.seeds:
                root_dir = Path(flags.keep or scratch, f"{Path(conf).stem}-{seed}")
                arguments = conf, seed, flags.conf_param, flags.episodes
                print(measure_random(*arguments) if flags.random else measure(*arguments, root_dir), flush=True)


if __name__ == "__main__":
    main()
