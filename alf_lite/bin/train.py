"""Train from a conf, or resume the run in a folder."""

import argparse
import datetime
import logging
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from alf_lite.bin import command
from alf_lite.errors import UserError

_SEED = "TrainerConfig.random_seed"

_log = logging.getLogger("alf_lite.train")


def make_parser() -> argparse.ArgumentParser:
    parser = command.parser_for("train", __doc__, "the run folder; by default a new one under runs/")
    parser.add_argument(
        "--conf",
        action="append",
        default=[],
        metavar="FILE_OR_NAME",
        help="a gin file, or a packaged conf such as ppo; later ones win",
    )
    parser.add_argument(
        "--debug", action="store_true", help="use one process, stop at the first NaN and name its source"
    )
    return parser


def train(flags: argparse.Namespace) -> None:
    saved = flags.root_dir and flags.root_dir / command.CONFIG_FILE
    before = (
        command.read_conf([saved], argparse.Namespace(conf_param=[], env=None)) if saved and saved.is_file() else None
    )
    if not (flags.conf or before):
        raise UserError("give a conf, such as --conf ppo, or the --root_dir of a run to resume.")
    conf = command.read_conf(flags.conf or [saved], flags)
    seeds = flags.seed, conf.get(_SEED), before and before.get(_SEED), secrets.randbelow(2**31)
    conf.bind(_SEED, next(seed for seed in seeds if seed is not None))
    root_dir = (
        flags.root_dir or Path(conf.get("TrainerConfig.root_dir") or _new_folder(Path(flags.conf[0]).stem)).expanduser()
    )

    from alf_lite.config import TrainerConfig
    from alf_lite.trainers.rl_trainer import RLTrainer
    from alf_lite.trainers.run_folder import write_atomically

    def start() -> None:
        write_atomically(root_dir / command.CONFIG_FILE, conf.text())
        print(f"Run folder: {root_dir}", flush=True)

    for change in conf.changes_from(before) if before else ():
        _log.info("changed since this run's last start: %s", change)
    with conf.applied():
        config = TrainerConfig(root_dir=str(root_dir))
        config.debug |= flags.debug
        trainer = RLTrainer(config)
        for binding in conf.unused():
            if not (binding.endswith("TrainerConfig.root_dir") or binding.startswith(f"{saved} line")):
                _log.warning("%s has not been used. Check its scope, and that what it names is built.", binding)
        trainer.train(on_start=start)


def _new_folder(name: str) -> Path:
    """The random part keeps runs apart that start in the same second."""
    return command.RUNS / f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(train, make_parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
