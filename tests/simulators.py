"""Batched simulators made of tensors, in each reset convention and with Isaac Lab's API."""

import types

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Ramp(gym.vector.VectorEnv):
    """Observes how many steps its episode has taken, and pays that plus the action's size if ``pays_action``.

    Environment ``i`` has episodes of ``2 + i % 3`` steps; the even ones terminate, and the odd ones are truncated.
    Like a real simulator, it writes every step into the same tensors, and never reads one.
    """

    def __init__(
        self,
        num_envs=4,
        mode="NextStep",
        device="cpu",
        action_space=None,
        final_key="final_obs",
        heeds_mask=True,
        arrays=False,
    ):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode}
        self.mode, self.final_key, self.heeds_mask, self.arrays = AutoresetMode(mode), final_key, heeds_mask, arrays
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.single_action_space = action_space or spaces.Discrete(2)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        index = torch.arange(num_envs, device=device)
        self.length, self.terminates = 2 + index % 3, index % 2 == 0
        self.count, self.ended = torch.zeros(num_envs, device=device), index < 0
        self.gain, self.resets = 1.0, torch.zeros(num_envs, device=device)

    def reset(self, *, seed=None, options=None):
        mask = torch.as_tensor(options["reset_mask"]) if options and self.heeds_mask else self.length > 0
        self.count.masked_fill_(mask, 0)
        self.ended &= ~mask
        self.resets += mask
        return self._given(self.count[:, None]), {}

    def step(self, actions):
        assert isinstance(actions, np.ndarray) if self.arrays else actions.device == self.count.device
        assert not (self.mode is AutoresetMode.DISABLED and self.count.is_cpu and self.ended.any())
        self.count += 1
        if self.mode is AutoresetMode.NEXT_STEP:
            self.count.masked_fill_(self.ended, 0)
        self.ended, reward = self.count >= self.length, self.gain * self.count
        terminated, truncated = self.ended & self.terminates, self.ended & ~self.terminates
        info = {"height": self._given(10 * self.count)}
        if self.mode is AutoresetMode.SAME_STEP:
            final = {self.final_key: self._given(self.count[:, None].clone())} if self.final_key else {}
            self.count.masked_fill_(self.ended, 0)
            info = {"height": self._given(10 * self.count), "final_info": info, **final}
        return *map(self._given, (self.count[:, None], reward, terminated, truncated)), info

    def _given(self, tensor):
        return tensor.numpy() if self.arrays else tensor


class IsaacRamp:
    """The same task behind Isaac Lab's API: it resets in the same step, and its observations come in groups."""

    is_vector_env = True

    def __init__(self, num_envs=4, curriculum=(), **settings):
        self.ramp, self.num_envs = Ramp(num_envs, "Disabled", action_space=spaces.Box(-1, 1, (1,))), num_envs
        self.cfg, self.curriculum_manager = (
            types.SimpleNamespace(**settings),
            types.SimpleNamespace(active_terms=curriculum),
        )
        box = types.SimpleNamespace(shape=(1,), dtype="float32", low=-np.inf, high=np.inf)
        self.single_observation_space = types.SimpleNamespace(spaces={"actor": box, "critic": box})
        self.single_action_space, self.friction = box, 0.5

    def reset(self, seed=None, env_ids=None, options=None):
        mask = torch.ones(self.num_envs, dtype=torch.bool)
        mask = mask if env_ids is None else (~mask).index_fill(0, env_ids, True)
        return self._groups(self.ramp.reset(options={"reset_mask": mask})[0]), {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.ramp.step(action)
        if getattr(self.cfg, "auto_reset", True):
            observation, _ = self.ramp.reset(options={"reset_mask": terminated | truncated})
        return self._groups(observation), reward, terminated, truncated, {"log": {"Metrics/pace": 2.0}}

    def close(self):
        pass

    def _groups(self, observation):
        return {"actor": observation, "critic": -observation}
