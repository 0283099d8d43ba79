"""Search over the hyperparameters that a conf's Sweep.space names, or resume the sweep in a folder."""

import argparse
from pathlib import Path

from alf_lite.bin import command
from alf_lite.config.record import bind_seed, new_folder
from alf_lite.errors import UserError, import_extra
from alf_lite.storage.migrations import conf_in
from alf_lite.storage.run_folder import locked
from alf_lite.system.files import write_atomically

_SWEEPS = Path("sweeps")
_LIMITS = ("Sweep.num_trials:", "Sweep.max_seconds:", "Sweep.cpus_per_trial:", "Sweep.gpus_per_trial:")

parser = command.parser_for("tune", __doc__, "the sweep's folder; by default a new one under sweeps/")
command.add_conf_flag(parser)
parser.add_argument("--ray_address", metavar="HOST:PORT", help="a Ray cluster whose nodes all see the folder")


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    from alf_lite.distributed.ray import connect
    from alf_lite.tuning.record import BEST_FILE, Record, refuse_others_files, write_conf
    from alf_lite.tuning.sweep import Sweep, share_of_gpus
    from alf_lite.tuning.trial import Trial

    if flags.root_dir:
        refuse_others_files(flags.root_dir)
    conf, before = command.starting_conf(flags), conf_in(flags.root_dir)
    bind_seed(conf, flags.seed, before)
    root = flags.root_dir or new_folder(_SWEEPS, flags.conf[0])
    for change in conf.changes_from(before) if before else ():
        if not change.startswith(("TrainerConfig.trust:", *_LIMITS)):
            raise UserError(f"{root} holds trials that this change would not match: {change}. Choose another root_dir.")
    sweep = Sweep.of(conf)
    sweep.check(conf)
    for module in ("ray.tune", *["optuna"] * (sweep.search == "optuna")):
        import_extra(module, "tune")
    from alf_lite.tuning.ray_tune import SweepRunner

    with locked(str(root)):
        record = Record(root)
        runner = SweepRunner(sweep, conf, root, record)
        record.save()  # It marks the folder as a sweep's, so it comes first.
        write_conf(root, conf)
        print(f"Sweep folder: {root}", flush=True)
        if runner.waiting:
            resources = connect(flags.ray_address).cluster_resources()
            gpus = share_of_gpus(sweep, conf.get("TrainerConfig.device") or "auto", resources)
            for kind, wanted in (("CPU", sweep.cpus_per_trial), ("GPU", gpus)):
                if wanted > resources.get(kind, 0) and not flags.ray_address:
                    raise UserError(f"a trial asks for {wanted:g} {kind}s, and there are {resources.get(kind, 0):g}.")
            runner.run(gpus)
        print(record.table(sweep.metric, sweep.mode))
        best = next((name for name in record.ranking(sweep.mode) if record.trials[name].score is not None), None)
        if best is None:
            raise UserError("no trial has a score. Fix what failed, or give the trials more time.")
        best_conf = sweep.trial_conf(conf, Trial(sweep, root, best).setting())
        write_atomically(root / BEST_FILE, best_conf.without("Sweep").text())
        print(f"Best run: {root / best}\nIts conf: {root / BEST_FILE}")


if __name__ == "__main__":
    raise SystemExit(main())
