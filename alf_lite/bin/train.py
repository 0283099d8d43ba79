"""Train from a conf, or resume the run in a folder."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from alf_lite.bin import command
from alf_lite.checks.errors import UserError
from alf_lite.settings.trainer_config import CONFIG_FILE, SEED, TrainerConfig

_log = logging.getLogger("alf_lite.train")


def make_parser() -> argparse.ArgumentParser:
    parser = command.parser_for("train", __doc__, "the run folder; by default a new one under runs/")
    command.add_conf_flag(parser)
    parser.add_argument("--ray_address", metavar="HOST:PORT", help="run the collectors on this Ray cluster")
    parser.add_argument(
        "--debug", action="store_true", help="use one process, stop at the first NaN and name its source"
    )
    return parser


def train(flags: argparse.Namespace) -> None:
    conf, before = command.starting_conf(flags)
    if flags.ray_address:
        if not conf.get("TrainerConfig.collectors"):
            raise UserError("--ray_address needs collectors. Add --conf collectors, or bind TrainerConfig.collectors.")
        conf.bind("Collectors.ray_address", flags.ray_address)
    root_dir = flags.root_dir or conf.get("TrainerConfig.root_dir") or command.new_folder(command.RUNS, flags.conf[0])

    from alf_lite.processes.learners import Learners, started_by_torchrun
    from alf_lite.trainers.rl_trainer import RLTrainer
    from alf_lite.trainers.run_folder import write_atomically

    learners = Learners(started_by_torchrun())
    root_dir, seed = learners.gather((Path(root_dir).expanduser(), conf.get(SEED)))[0]
    conf.bind(SEED, seed)
    if learners.rank:
        logging.getLogger("alf_lite").setLevel(logging.ERROR)

    def start() -> None:
        write_atomically(root_dir / CONFIG_FILE, conf.text())
        print(f"Run folder: {root_dir}", flush=True)

    for change in conf.changes_from(before) if before else ():
        _log.info("changed since this run's last start: %s", change)
    with conf.applied():
        config = TrainerConfig(root_dir=str(root_dir), data_parallel=started_by_torchrun())
        config.debug |= flags.debug
        trainer = RLTrainer(config)
        for binding in conf.unused():
            if not (binding.endswith("TrainerConfig.root_dir") or binding.startswith(f"{root_dir / CONFIG_FILE} line")):
                _log.warning("%s has not been used. Check its scope, and that what it names is built.", binding)
        trainer.train(on_start=start)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(train, make_parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
