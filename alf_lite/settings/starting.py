"""What a run's start adds to its conf, from a command and from Python alike: a folder, a seed and an environment."""

import datetime
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alf_lite.settings import reading
from alf_lite.settings.conf import Conf
from alf_lite.settings.trainer_config import CONFIG_FILE, SEED

_log = logging.getLogger(__name__)


def saved_conf(root_dir: Path | None) -> Conf | None:
    return Conf(root_dir / CONFIG_FILE) if root_dir and (root_dir / CONFIG_FILE).is_file() else None


def conf_to_resume(read: Callable[[], Conf], before: Conf | None) -> Conf:
    """What ``read`` gives. A run that began with the packaged confs of an earlier release keeps those."""
    chosen, since = read(), None
    for release in reading.releases() if before else ():
        with reading.as_released(release):
            earlier = read()
        if before and len(earlier.changes_from(before)) < len(chosen.changes_from(before)):
            chosen, since = earlier, release
    if since:
        _log.info("this run began with the confs of release %d, and keeps them. A new run gets today's.", since)
    return chosen


def bind_seed(conf: Conf, seed: int | None, before: Conf | None) -> None:
    """The seed that was given, else the conf's, else that of the run that resumes, else a new one."""
    seeds = seed, conf.get(SEED), before and before.get(SEED), secrets.randbelow(2**31)
    conf.bind(SEED, next(each for each in seeds if each is not None))


def bind_environment(conf: Conf, env: Any) -> None:
    """Have the conf make ``env``, in place of whatever it made or reached before."""
    conf.bind("create_environment.env_name", env)
    if conf.get("TrainerConfig.environment_ctor"):
        conf.bind("TrainerConfig.environment_ctor", None)
    for servers in ("create_environment.addresses", "create_environment.eval_addresses"):
        if conf.get(servers):
            _log.warning("%s is made here, in place of %s.", env, servers)
            conf.bind(servers, [])


def new_folder(parent: Path, conf_name: str) -> Path:
    """The random part keeps runs apart that start in the same second."""
    return parent / f"{Path(conf_name).stem}-{datetime.datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
