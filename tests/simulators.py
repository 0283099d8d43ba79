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
        self.steps = 0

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
        self.steps += 1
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
    """The same task behind Isaac Lab's API: it resets in the same step, and its observations come in groups.

    ``history`` holds the last four values of a clock. As in Isaac Lab, ``reset`` adds to every environment's. With an
    ``auto_reset`` setting it is mjlab, whose ``reset`` does not. Both write an episode's logs as they reset it.
    """

    is_vector_env = True

    def __init__(self, num_envs=4, blows_up=False, **settings):
        self.ramp, self.num_envs = Ramp(num_envs, "Disabled", action_space=spaces.Box(-1, 1, (1,))), num_envs
        self.cfg, self.blows_up = types.SimpleNamespace(**settings), blows_up
        box, history = (types.SimpleNamespace(shape=(n,), dtype="float32", low=-np.inf, high=np.inf) for n in (1, 4))
        self.single_observation_space = types.SimpleNamespace(spaces={"actor": box, "critic": box, "history": history})
        self.single_action_space, self.friction, self.extras = box, 0.5, {}
        self.history, self.earned = torch.zeros(num_envs, 4), torch.zeros(num_envs)

    def reset(self, seed=None, env_ids=None, options=None):
        everyone = torch.ones(self.num_envs, dtype=torch.bool)
        mask = everyone if env_ids is None else (~everyone).index_fill(0, env_ids, True)
        self._reset(mask)
        return self._observe(mask if hasattr(self.cfg, "auto_reset") else everyone), self.extras

    def step(self, action):
        _, reward, terminated, truncated, _ = self.ramp.step(action)
        self.earned += reward
        self.extras["log"], ended = {"Metrics/pace": 2.0}, terminated | truncated
        if self.blows_up:
            self.ramp.count[terminated] = torch.nan
        if getattr(self.cfg, "auto_reset", True) and ended.any():
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = self._observe(ended & False)
            self._reset(ended)
        return self._observe(ended | True), reward, terminated, truncated, self.extras

    def close(self):
        pass

    def _reset(self, mask):
        self.extras["log"] = {"Metrics/pace": 2.0, "Episode_Reward/count": self.earned[mask].mean()}
        self.earned[mask], self.history[mask] = 0, 0
        self.ramp.reset(options={"reset_mask": mask})

    def _observe(self, remembers):
        count = self.ramp.count[:, None].clone()
        self.history[remembers] = torch.cat([self.history[:, 1:], count], 1)[remembers]
        return {"actor": count, "critic": -count, "history": self.history.clone()}
