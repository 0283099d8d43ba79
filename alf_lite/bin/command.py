"""Train, play and tune reinforcement-learning agents. Each command has its own --help."""

import argparse
import functools
import importlib
import logging
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from alf_lite.analysis.runs import Groups, grouped
from alf_lite.config.conf import Conf
from alf_lite.config.reading import DEFAULT_CONF
from alf_lite.config.record import bind_environment
from alf_lite.config.trainer_config import CONFIG_FILE, RUNS, refuse_training_in, saved_run_at
from alf_lite.errors import UserError, WorkerError, message_of
from alf_lite.storage.migrations import stored_conf
from alf_lite.storage.run_folder import EPISODES_FILE

COMMANDS = ("train", "play", "diagnose", "report", "plot", "export", "tune", "collect", "serve_env")
Command = Callable[[argparse.Namespace], None]


def parser_for(name: str, description: str | None, root_dir_help: str | None = None) -> argparse.ArgumentParser:
    """With the flags that change a conf, and those that name a folder if there is ``root_dir_help``."""
    parser = argparse.ArgumentParser(f"alf-lite {name}", description=description, allow_abbrev=False)
    add = parser.add_argument
    if root_dir_help:
        add("--root_dir", type=lambda text: Path(text).expanduser(), metavar="DIR", help=root_dir_help)
        add("--trust", action="store_true", help="let a run that somebody else wrote import the code that it names")
    meaning = "a binding that wins over the conf; may be repeated"
    add("--conf_param", action="append", default=[], metavar="'Name.arg=value'", help=meaning)
    add("--env", metavar="ID", help="a Gymnasium id, or module:Id, in place of the conf's")
    add("--seed", type=count, metavar="N", help="the random seed")
    return parser


def add_conf_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "a gin file, or a packaged conf such as ppo; later ones win"
    parser.add_argument("--conf", action="append", default=[], metavar="FILE_OR_NAME", help=meaning)


def add_checkpoint_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "the iteration to load, or best (default: latest)"
    parser.add_argument("--checkpoint_step", type=checkpoint_step, default="latest", metavar="N", help=meaning)


def add_runs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="run folders, or folders of seeds; by default the newest"
    )


def add_comparison_flags(parser: argparse.ArgumentParser) -> None:
    add_runs_argument(parser)
    parser.add_argument("--labels", nargs="+", default=[], metavar="LABEL", help="a name for each group of seeds")


def groups_of(flags: argparse.Namespace) -> Groups:
    """The newest run comes with its other seeds."""
    newest = None if flags.runs else find_run(None)
    given = [newest.parent if newest.parent != RUNS.absolute() else newest] if newest else flags.runs
    return grouped(given, getattr(flags, "labels", ()))


def count(text: str) -> int:
    """A whole number of at least 0; ``1e6`` is one."""
    number = int(text) if text.isdigit() else float(text)
    if not (0 <= number < float("inf") and number == int(number)):
        raise ValueError(text)
    return int(number)


def checkpoint_step(text: str) -> int | str:
    return count(text) if text[:1].isdigit() else text


def read_conf(files: Sequence[str | Path], flags: argparse.Namespace, stored: Path | None = None) -> Conf:
    """The user's own ``files`` or, with none, the conf that a run has ``stored``; and then the flags."""
    conf = stored_conf(stored, flags.conf_param, flags.trust) if stored and not files else Conf(files, flags.conf_param)
    if flags.env:
        bind_environment(conf, flags.env)
    return conf


def starting_conf(flags: argparse.Namespace) -> Conf:
    """That of ``--conf``, or else the one that ``--root_dir`` holds, or else the default agent's."""
    refuse_training_in(flags.root_dir)
    stored = flags.root_dir and flags.root_dir / CONFIG_FILE
    if other := getattr(flags, "conf_from", None):
        if flags.conf:
            raise UserError("give either --conf or --conf_from.")
        stored = saved_run_at(other) / CONFIG_FILE
    if not (flags.conf or (stored and stored.is_file())):
        if not (flags.env or getattr(flags, "dataset", None)):
            raise UserError(
                "give an --env, a --dataset, a --conf, or the --root_dir of a run to resume. See train --list."
            )
        flags.conf = [str(DEFAULT_CONF)]
    conf = read_conf(flags.conf, flags, stored)
    if flags.trust:
        conf.bind("TrainerConfig.trust", True)
    return conf


def output_path(text: str) -> Path:
    """It is absolute, because a simulator may change the working directory."""
    return Path(text).expanduser().absolute()


def refuse_output(path: Path, suffix: str) -> None:
    """Unless it has that ending, and is none of a run's own files."""
    if path.suffix.lower() != suffix or path.is_dir():
        raise UserError(f"cannot write {path}: it must be a file whose name ends in {suffix}.")
    if path.name == EPISODES_FILE and (path.parent / CONFIG_FILE).exists():
        raise UserError(f"{path} is that run's own log. Choose another name.")


def find_run(root_dir: Path | None) -> Path:
    """The given run folder, else the one under ``runs/`` that was last started or resumed."""
    if root_dir is None:
        found = [*RUNS.glob(f"*/{CONFIG_FILE}"), *RUNS.glob(f"*/seed-*/{CONFIG_FILE}")]
        if not found:
            raise UserError(f"there is no run under {RUNS}/. Train one first, or name one with --root_dir.")
        root_dir = max(found, key=lambda path: path.stat().st_mtime_ns).parent
        print(f"Using the newest run, {root_dir}", flush=True)
    return saved_run_at(root_dir)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def entry_point(parser: argparse.ArgumentParser) -> Callable[[Command], Callable[..., int]]:
    """Turn a function of the parsed flags into ``main(argv=None)``, which returns the exit status."""
    return lambda command: functools.partial(_run, parser, command)


def _run(parser: argparse.ArgumentParser, command: Command, argv: Sequence[str] | None = None) -> int:
    """The exit status: 2 for the user's mistake, 1 for a dead worker, 130 for an interruption."""
    flags = parser.parse_args(argv)
    handler, logger = logging.StreamHandler(), logging.getLogger("alf_lite")
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        command(flags)
    except (UserError, WorkerError, OSError) as error:
        if isinstance(error, OSError) and not _raised_here(error):
            raise
        print(f"error: {message_of(error)}", file=sys.stderr)
        return 1 if isinstance(error, WorkerError) else 2
    except KeyboardInterrupt as interruption:
        print(f"Stopped: {interruption}." if interruption.args else "Stopped.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def _raised_here(error: Exception) -> bool:
    """Whether only this package and the standard library were running, and so none of the user's code."""
    scopes = (frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {(scope.get("__package__") or scope["__name__"]).partition(".")[0] for scope in scopes}
    return packages <= {"alf_lite", *sys.stdlib_module_names}


def main(argv: Sequence[str] | None = None) -> int:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    parser = argparse.ArgumentParser("alf-lite", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    modules = {each.replace("_", "-"): importlib.import_module(f"alf_lite.bin.{each}") for each in COMMANDS}
    for each, module in modules.items():
        commands.add_parser(each, help=str(module.__doc__).replace("%", "%%"))
    return modules[parser.parse_args([name if name.startswith("-") else name.replace("_", "-")]).command].main(flags)


if __name__ == "__main__":
    raise SystemExit(main())
