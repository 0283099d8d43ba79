"""What a run's start adds to its conf, from a command and from Python alike: a folder, a seed and an environment."""

import datetime
import logging
import secrets
from pathlib import Path
from typing import Any

from alf_lite.checks.errors import UserError
from alf_lite.settings.conf import Conf
from alf_lite.settings.trainer_config import CONFIG_FILE, ENV_NAME, SEED, TASK_KEYS

# Only a new run reads these.
_OF_THE_START = (SEED, "TrainerConfig.init_from")
# A finished run gives the same policy whatever these are.
_NOT_OF_THE_WEIGHTS = (
    *(f"TrainerConfig.{name}" for name in ("callbacks", "compile", "debug", "device", "num_threads", "replay_device")),
    *("TrainerConfig.root_dir", "TrainerConfig.trust", "create_environment.num_workers", "MlflowLogger", "WandbLogger"),
)

_log = logging.getLogger(__name__)


def saved_conf(root_dir: Path | None) -> Conf | None:
    return Conf.stored(root_dir / CONFIG_FILE) if root_dir and (root_dir / CONFIG_FILE).is_file() else None


def refuse_no_task(conf: Conf, before: Conf | None) -> None:
    if conf.get("TrainerConfig.algorithm_ctor") and not any(map(conf.get, TASK_KEYS)):
        resume = " To resume this folder's run on its own task, give no conf." * bool(before)
        raise UserError(f"the conf names no task. Give env= or --env, or else dataset= or --dataset.{resume}")


def refuse_changes(conf: Conf, before: Conf, root_dir: Path, is_finished: bool) -> None:
    """Refuse what cannot take effect in a run that has saved, which would give weights that were not asked for."""
    changes = {each.partition(":")[0]: each for each in conf.changes_from(before) if not each.endswith("None -> unset")}
    given = {key: changes[key] for key in _OF_THE_START if key in changes and conf.get(key) is not None}
    named = [each for key, each in changes.items() if not key.startswith(_NOT_OF_THE_WEIGHTS)] if is_finished else []
    if named or given:
        remedy = f"leave {' and '.join(given)} as before" if given else "raise its limit to train on with them"
        raise UserError(
            f"{root_dir} holds a run that {'has finished' if is_finished else 'began'} with other settings "
            f"({'; '.join(named or given.values())}). Choose another root_dir, or {remedy}."
        )


def bind_seed(conf: Conf, seed: int | None, before: Conf | None) -> None:
    """The seed that was given, else the conf's, else that of the run that resumes, else a new one."""
    seeds = seed, conf.get(SEED), before and before.get(SEED), secrets.randbelow(2**31)
    conf.bind(SEED, next(each for each in seeds if each is not None))


def bind_environment(conf: Conf, env: Any) -> None:
    """Have the conf make ``env``, in place of whatever it made or reached before."""
    conf.bind(ENV_NAME, env)
    if conf.get("TrainerConfig.environment_ctor"):
        conf.bind("TrainerConfig.environment_ctor", None)
    for servers in ("create_environment.addresses", "create_environment.eval_addresses"):
        if conf.get(servers):
            _log.info("%s is made here, in place of %s.", env, servers)
            conf.bind(servers, [])


def new_folder(parent: Path, conf_name: str) -> Path:
    """The random part keeps runs apart that start in the same second."""
    return parent / f"{Path(conf_name).stem}-{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
