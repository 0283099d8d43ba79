"""Train shipped confs on several seeds, and print the mean return of 20 episodes of play for each."""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from pathlib import Path

from alf_lite.bin import play, train


def measure(conf: str, seed: int, params: list[str], root_dir: Path) -> str:
    result_file = root_dir / "result.json"
    bindings = [f"--conf_param={param}" for param in params]
    with contextlib.redirect_stdout(io.StringIO()):
        status = train.main([f"--conf={conf}", f"--seed={seed}", f"--root_dir={root_dir}", *bindings])
        status = status or play.main(
            [f"--root_dir={root_dir}", "--norender", "--num_episodes=20", f"--result_file={result_file}"]
        )
    if status:
        raise SystemExit(status)
    result = json.loads(result_file.read_text())
    last = json.loads((root_dir / "metrics.jsonl").read_text().splitlines()[-1])
    result["return"] = [sum(each) if isinstance(each, list) else each for each in result.pop("returns")]
    means = [f"{name} {statistics.mean(values):.2f}" for name, values in result.items() if isinstance(values, list)]
    budget = f"{last['env_steps']} steps, {last['seconds']:.0f} s"
    return f"{' '.join([conf, *params])} seed {seed}: {', '.join(means)}; {budget}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("confs", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--conf_param", action="append", default=[])
    parser.add_argument("--keep", type=Path, help="keep the run folders under this one")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for conf in flags.confs:
            for seed in flags.seeds:
                root_dir = Path(flags.keep or scratch, f"{Path(conf).stem}-{seed}")
                print(measure(conf, seed, flags.conf_param, root_dir), flush=True)


if __name__ == "__main__":
    main()
