"""Write a run's policy, with its normalisers and state, as one ONNX file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from alf_lite.bin import command
from alf_lite.settings.trainer_config import CONFIG_FILE


def make_parser() -> argparse.ArgumentParser:
    parser = command.parser_for("export", __doc__, "the run folder; by default the newest under runs/")
    parser.add_argument(
        "--checkpoint_step",
        type=command.checkpoint_step,
        default="latest",
        metavar="N",
        help="the iteration to load, or best (default: latest)",
    )
    parser.add_argument("--out", type=Path, metavar="policy.onnx", help="default: policy.onnx in the run folder")
    return parser


def export(flags: argparse.Namespace) -> None:
    root_dir = command.find_run(flags.root_dir)
    conf, path = command.read_conf([root_dir / CONFIG_FILE], flags), flags.out or root_dir / "policy.onnx"

    from alf_lite.playback.export import export_onnx
    from alf_lite.playback.opening import opened_run
    from alf_lite.storage.weights import load_weights

    with opened_run(root_dir, conf, flags.seed) as (env, algorithm):
        load_weights(root_dir, algorithm, flags.checkpoint_step)
        difference = export_onnx(algorithm, env, path)
    print(f"Wrote {path}; under onnxruntime its actions are within {difference:.1e} of play's.")


def main(argv: Sequence[str] | None = None) -> int:
    return command.run_command(export, make_parser().parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
