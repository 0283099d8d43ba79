"""Train from a conf, or resume the run in a folder."""

import argparse

from alf_lite.bin import command, seeds
from alf_lite.config import catalogue, choices
from alf_lite.config.trainer_config import SEED
from alf_lite.errors import UserError

parser = command.parser_for("train", __doc__, "the run folder; by default a new one under runs/")
command.add_conf_flag(parser)
parser.add_argument("--conf_from", metavar="RUN", help="start with the conf that another run has stored")
parser.add_argument("--seeds", nargs="+", type=command.count, metavar="N", help="train each of these, side by side")
parser.add_argument("--dataset", metavar="DIR", help="train on these trajectories, or this Minari dataset, alone")
parser.add_argument("--demonstrations", metavar="DIR", help="learn from these trajectories beside the environment")
parser.add_argument("--ray_address", metavar="HOST:PORT", help="run the collectors on this Ray cluster")
parser.add_argument("--debug", action="store_true", help="use one process, stop at the first NaN and name its source")
parser.add_argument("--list", action="store_true", help="list the packaged confs, and do not train")
parser.add_argument("--show", action="store_true", help="explain the conf's settings, and do not train")


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    if flags.list:
        return print(catalogue.listing())
    if not flags.show and (wanted := seeds.seeds_to_train(flags)):
        return seeds.train_seeds(flags, wanted)
    conf = command.starting_conf(flags)
    for name in ("dataset", "demonstrations"):
        if getattr(flags, name):
            conf.bind(f"TrainerConfig.{name}", getattr(flags, name))
    if flags.ray_address:
        if not conf.get("TrainerConfig.collectors"):
            raise UserError("--ray_address needs collectors. Add --conf collectors, or bind TrainerConfig.collectors.")
        conf.bind("Collectors.ray_address", flags.ray_address)
    if flags.show:
        from alf_lite.playback.play import settings_chosen

        if flags.seed is not None:
            conf.bind(SEED, flags.seed)
        settings, made = settings_chosen(conf)
        choices.bind_choices(conf, ())
        return print(*catalogue.settings_in(conf, settings), choices.text_of(made), sep="\n", end="")

    from alf_lite.api.training import prepared
    from alf_lite.trainer.growth import Growth

    growth, root_dir = Growth(conf), flags.root_dir
    while not growth.is_done:
        with growth, prepared(conf, root_dir, flags.seed, [*flags.conf, ""][0], flags.debug) as (trainer, on_start):
            root_dir = trainer.config.root_dir
            if growth.resumes_in(trainer):
                trainer.train(on_start=on_start)


if __name__ == "__main__":
    raise SystemExit(main())
