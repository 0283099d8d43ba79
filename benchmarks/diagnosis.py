"""Measure ``diagnose`` on healthy runs and on runs broken on purpose, follow its remedies, and write the table.

Each case's result is kept as soon as it is known. Delete benchmarks/diagnosis.json to measure changed rules.
"""

import argparse
import json
import logging
import logging.handlers
import re
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym

import alf_lite
from alf_lite.environments.single import single_environment
from alf_lite.system.files import write_atomically
from benchmarks.diagnosis_cases import BROKEN, HEALTHY, SEED, Case
from benchmarks.faults import RewardAbove

ROOT = Path(__file__).parent.parent
RESULTS, PAGE = ROOT / "benchmarks/diagnosis.json", ROOT / "docs/results.md"
_WRITTEN = re.compile(r"(?<=<!-- benchmarks\.diagnosis writes from here\. -->\n).*?(?=<!-- To here\. -->)", re.DOTALL)
_EPISODES = 30


class Runs:
    """Each distinct run is trained once, since a remedy often gives a healthy one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._runs = folder, dict[str, tuple[Path, list[str]]]()

    def trained(self, case: Case) -> tuple[Path, list[str]]:
        """Its folder, and the kinds that training has printed."""
        params = {**case.params, "create_environment.gym_env_wrappers": [case.wrapper] * bool(case.wrapper)}
        if (key := repr((case[:3], sorted(params.items())))) not in self._runs:
            folder, printed = self._folder / str(len(self._runs)), logging.handlers.BufferingHandler(1000)
            (logger := logging.getLogger("alf_lite.trainer.findings")).addHandler(printed)
            options: dict[str, Any] = {"compile": False, "num_checkpoints": 1, "show_progress": False, "seed": SEED}
            alf_lite.train(case.conf, case.env, root_dir=folder, num_env_steps=case.steps, params=params, **options)
            logger.removeHandler(printed)
            self._runs[key] = folder, [each.getMessage().partition(":")[0] for each in printed.buffer]
        return self._runs[key]

    def score(self, case: Case) -> alf_lite.Evaluation:
        """With the task's own rewards."""
        keeps = case.wrapper and getattr(case.wrapper, "func", case.wrapper) is not RewardAbove

        def make() -> gym.Env[Any, Any]:
            env = single_environment(case.env, {}, case.params.get("create_environment.max_episode_steps"))
            return case.wrapper(env) if case.wrapper and keeps else env

        return alf_lite.evaluate(self.trained(case)[0], make, _EPISODES)

    def result_of(self, case: Case) -> dict[str, Any]:
        folder, printed = self.trained(case)
        findings = {each.kind: each for each in alf_lite.diagnose(folder)}
        result: dict[str, Any] = {"found": list(findings), "printed": printed}
        if case.kind:
            result["score"] = (before := self.score(case)).mean
            if finding := findings.get(case.kind):
                mended = (
                    case._replace(params={**case.params, **finding.params})
                    if finding.params
                    else case._replace(wrapper=None)
                )
                after = self.score(mended)
                result |= {"mended_score": after.mean, "gain": (after - before).interval}
        return result


def tables_of(results: dict[str, Any]) -> str:
    broken, healthy = (
        [(case, results[case.name]) for case in cases if case.name in results] for cases in (BROKEN, HEALTHY)
    )
    right = [own for case, own in broken if case.kind in own["found"]]
    alarms = {case.name: kinds for case, own in healthy if (kinds := sorted({*own["found"], *own["printed"]}))}
    listed = "; ".join(f"{name} ({', '.join(f'`{kind}`' for kind in kinds)})" for name, kinds in alarms.items())
    helps, harms = sum(own["gain"][0] > 0 for own in right), sum(own["gain"][1] < 0 for own in right)
    text = (
        f"The right kind is found for {len(right)} of {len(broken)} broken runs, and for "
        f"{sum(len(own['found']) == 1 for own in right)} of them it is the only one.\n"
        f"Of {len(healthy)} healthy runs, {len(alarms)} got a finding, while training or at the end"
        f"{': ' * bool(alarms)}{listed}.\n"
        f"Of the {len(right)} remedies, {helps} raised the score by more than its noise, and {harms} lowered it.\n\n"
        "| fault | run | found | score | after the remedy |\n| --- | --- | --- | --- | --- |\n"
    )
    for case, own in broken:
        found = "it" if own["found"] == [case.kind] else ", ".join(f"`{kind}`" for kind in own["found"]) or "nothing"
        after = (
            f"{own['mended_score']:.4g}" + ", within noise" * (own["gain"][0] <= 0 <= own["gain"][1])
            if "gain" in own
            else ""
        )
        text += f"| `{case.kind}` | {case.name} | {found} | {own['score']:.4g} | {after} |\n"
    return text


def kept_results() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def page_with_tables() -> str:
    return _WRITTEN.sub(lambda _: f"\n{tables_of(kept_results())}\n", PAGE.read_text())


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs, results = Runs(Path(folder)), kept_results()
        for case in (case for case in (*BROKEN, *HEALTHY) if case.name not in results):
            results[case.name] = runs.result_of(case)
            write_atomically(
                RESULTS, "{\n" + ",\n".join(json.dumps({name: own})[1:-1] for name, own in results.items()) + "\n}\n"
            )
            print(f"{case.name}: {results[case.name]}", flush=True)
    PAGE.write_text(page_with_tables())


if __name__ == "__main__":
    main()
