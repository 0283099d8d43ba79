"""Write a run's policy, with its normalisers and state, as one ONNX file."""

import argparse
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from alf_lite.bin import command
from alf_lite.config import trainer_config

parser = command.parser_for("export", __doc__, "the run folder; by default the newest under runs/")
command.add_checkpoint_flag(parser)
parser.add_argument("--out", type=command.output_path, metavar="FILE", help="default: policy.onnx in the run folder")


@command.entry_point(parser)
def main(flags: argparse.Namespace) -> None:
    root_dir = command.find_run(flags.root_dir)

    from alf_lite.playback.onnx import RandomSteps, export_onnx
    from alf_lite.playback.play import algorithm_for, names_its_environment, opened_run
    from alf_lite.storage.weights import conf_file, load_weights
    from alf_lite.trainer.growth import stated_lengths

    conf = command.read_conf([], flags, conf_file(root_dir, flags.checkpoint_step))
    path = flags.out or (Path.cwd() if root_dir.parent == trainer_config.PRETRAINED else root_dir) / "policy.onnx"
    with contextlib.ExitStack() as stack:
        if not names_its_environment(conf) and (stored := RandomSteps.read(root_dir, flags.checkpoint_step)):
            env: Any = dataclasses.replace(stored.padded_to(stated_lengths(conf)), batch_size=1)
            algorithm, inputs = algorithm_for(root_dir, conf, env, "cpu"), ", on random observations"
        else:
            (env, algorithm), inputs = stack.enter_context(opened_run(root_dir, conf, flags.seed)), ""
        load_weights(root_dir, algorithm, flags.checkpoint_step)
        difference = export_onnx(algorithm, env, path)
    print(f"Wrote {path}; under onnxruntime its actions are within {difference:.1e} of play's{inputs}.")


if __name__ == "__main__":
    raise SystemExit(main())
