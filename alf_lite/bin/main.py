"""Reinforcement learning in PyTorch. For a command's flags, run: alf-lite COMMAND --help"""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = ("train", "play", "plot", "export", "tune", "collect", "serve_env")


def main(argv: Sequence[str] | None = None) -> int:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    parser = argparse.ArgumentParser("alf-lite", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    modules = {each.replace("_", "-"): importlib.import_module(f"alf_lite.bin.{each}") for each in COMMANDS}
    for each, module in modules.items():
        commands.add_parser(each, help=str(module.__doc__).replace("%", "%%"))
    return modules[parser.parse_args([name if name.startswith("-") else name.replace("_", "-")]).command].main(flags)


if __name__ == "__main__":
    sys.exit(main())
