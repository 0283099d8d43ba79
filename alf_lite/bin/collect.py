"""Collect for a run that listens for collectors, until it ends or until Ctrl-C or SIGTERM."""

import argparse
import signal

from alf_lite.bin import command
from alf_lite.config.trainer_config import CONFIG_FILE
from alf_lite.errors import UserError

parser = command.parser_for("collect", __doc__, "the run's folder, in place of --conf")
command.add_conf_flag(parser)
parser.add_argument("--address", metavar="HOST:PORT", help="the learner; by default the conf's Collectors.listen")
parser.add_argument("--device", default="cpu", help="where the policy acts")
parser.add_argument("--max_unrolls", type=command.count, default=0, metavar="N", help="leave after so many")


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    if not (flags.conf or flags.root_dir):
        raise UserError(f"give the run's --root_dir, or its {CONFIG_FILE} as --conf.")
    if flags.seed is not None:
        raise UserError("a collector takes no --seed: the learner gives it one.")
    conf = command.read_conf(flags.conf, flags, None if flags.conf else command.find_run(flags.root_dir) / CONFIG_FILE)
    if not (address := flags.address or conf.get("Collectors.listen")):
        raise UserError("give the learner's --address. Its conf needs Collectors.listen, as in the mixin joinable.")

    from alf_lite.distributed.elastic import join

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with conf.applied():
            print(f"Left after {join(address, flags.device, flags.max_unrolls):,} unrolls.")
    finally:
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    raise SystemExit(main())
