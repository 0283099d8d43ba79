"""The games of stable-retro, Gym Retro's successor."""

from typing import Any

from gymnasium.envs.registration import EnvSpec

from alf_lite.checks.errors import UserError, import_extra
from alf_lite.checks.ranges import Size
from alf_lite.environments.wrappers import RepeatAction
from alf_lite.settings.declaring import configurable

PREFIX, ENTRY_POINT = "Retro/", f"{__name__}:RetroGame"


def spec_of(env_name: str) -> EnvSpec:
    return EnvSpec(env_name, ENTRY_POINT, kwargs={"game": env_name.removeprefix(PREFIX)})


@configurable
class RetroGame(RepeatAction):
    """Holds each action for ``frame_skip`` frames. Other keyword arguments go to ``stable_retro.make``."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}  # noqa: RUF012

    def __init__(self, game: str, frame_skip: Size = 4, render_mode: str | None = None, **retro_kwargs: Any) -> None:
        retro = import_extra("stable_retro", "retro")
        try:
            env = retro.make(game, render_mode=render_mode, **retro_kwargs)
        except FileNotFoundError:
            raise UserError(
                f"stable-retro has no ROM of {game!r}. It bundles 'Airstriker-Genesis-v0'; add others with "
                "python -m stable_retro.import FOLDER."
            ) from None
        super().__init__(env, frame_skip)
