"""Atari games on ALE's native vector environment, and the games of stable-retro."""

import inspect
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from alf_lite.config.arguments import Count, Size, configurable
from alf_lite.environments.wrappers import RepeatAction
from alf_lite.errors import UserError, import_extra

#: What an id may be registered with, beside the settings that every id has.
_OF_THE_GAME = ("mode", "difficulty", "full_action_space", "continuous")
_ENDLESS_FRAMES = 2**30
PREFIX, ENTRY_POINT = "Retro/", f"{__name__}:RetroGame"


def is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py")


@configurable
class AtariVectorEnv:
    """One grey ``[1, size, size]`` frame a step, the brighter of the last two of ``frame_skip``.

    Frames are not stacked and rewards not clipped: ``FrameStacker`` and ``RewardClipping`` do that,
    so replay holds each frame once and metrics see game scores. An episode is a whole game.
    Other keyword arguments go to ``ale_py.AtariVectorEnv``.
    """

    def __init__(
        self,
        spec: EnvSpec,
        num_envs: Size,
        max_episode_steps: Count | None,
        render_mode: str | None,
        frame_skip: Size = 4,
        size: Size = 84,
        noop_max: Count = 30,
        **ale_kwargs: Any,
    ) -> None:
        native = import_extra("ale_py.vector_env", "atari").AtariVectorEnv
        given = {key: spec.kwargs[key] for key in _OF_THE_GAME if spec.kwargs.get(key)} | ale_kwargs
        for name in given.keys() - (inspect.signature(native).parameters.keys() - {"autoreset_mode"}):
            raise UserError(
                f"ALE's vector environment takes no {name!r} here. With gym_env_wrappers, or a list of env_kwargs, you "
                "get Gymnasium's plain game, which has more arguments and no preprocessing."
            )
        settings = {
            "game": spec.kwargs["game"],
            "num_envs": num_envs,
            "repeat_action_probability": spec.kwargs["repeat_action_probability"],
            "max_num_frames_per_episode": spec.kwargs["max_num_frames_per_episode"],
            "frameskip": frame_skip,
            "noop_max": noop_max,
            "stack_num": 1,
            "reward_clipping": False,
            "img_height": size,
            "img_width": size,
            **given,
        }
        if max_episode_steps is not None:
            settings["max_num_frames_per_episode"] = max_episode_steps * frame_skip or _ENDLESS_FRAMES
        self._games = [native(**settings)]
        if render_mode:
            # The native environment cannot render, so a twin plays along at full size and in colour.
            self._games.append(native(**{**settings, "img_height": 210, "img_width": 160, "grayscale": False}))
        self.single_observation_space = self._games[0].single_observation_space
        self.single_action_space = self._games[0].single_action_space
        self.render_mode, self.unwrapped = render_mode, self
        self.metadata = {"render_fps": 60 / frame_skip, "autoreset_mode": "NextStep"}

    def reset(self, seed: list[int] | None) -> Any:
        return self._keep([game.reset(seed=seed and np.array(seed)) for game in self._games])

    def step(self, actions: np.ndarray) -> Any:
        return self._keep([game.step(actions) for game in self._games])

    def render(self) -> np.ndarray:
        return self._screens[:, 0].repeat(2, axis=1).repeat(2, axis=2)

    def close(self) -> None:
        for game in self._games:
            game.close()

    def _keep(self, results: list[Any]) -> Any:
        self._screens = results[-1][0]
        return results[0]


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
