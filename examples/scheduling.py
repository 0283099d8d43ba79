"""One machine and a queue of jobs: a list to observe, a masked choice among its members, and a continuous speed."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOST_JOBS, EPISODE_STEPS, TOP_SPEED = 10, 200, 3.0
# Jobs in a step, on average. They bring about 0.95 of work, which is what a speed of 0.95 could do.
ARRIVAL_RATE = 0.35
# The least and the most of a job's size and of its weight. Both are uniform in their logarithms.
SMALLEST, LARGEST = np.array([0.5, 0.25]), np.array([8.0, 4.0])
ENERGY_PRICE = 2.0
# A job that finds the queue full is lost, and costs as much as if it had waited for so many steps.
LOST_JOB_STEPS = 20
# From a sweep of weighted_shortest_job: coarsely from 0 to 3, then on the seeds 0 to 299, where the speeds 1.3, 1.4,
# 1.5 and 1.6 had mean returns of -868, -853, -850 and -854. One episode's return deviates by about 170.
BEST_CONSTANT_SPEED = 1.5


class Scheduling(gym.Env[dict[str, Any], dict[str, Any]]):
    """In each step the machine works on the chosen job, at the chosen speed, until the step or the job ends.

    A job is its remaining size and its weight. A step costs the weights of the jobs that are still waiting after it,
    and the square of the speed for as long as the machine has worked.
    """

    def __init__(self) -> None:
        job = spaces.Box(np.zeros(2, np.float32), LARGEST.astype(np.float32))
        self.observation_space = spaces.Dict(jobs=spaces.Sequence(job), action_mask=spaces.MultiBinary(MOST_JOBS))
        self.action_space = spaces.Dict(job=spaces.Discrete(MOST_JOBS), speed=spaces.Box(0, TOP_SPEED, ()))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._jobs: list[list[float]] = []
        self._steps = 0
        self._admit(2)
        return self._observe(), {}

    def step(self, action: dict[str, Any]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        index, speed, energy = int(action["job"]), float(action["speed"]), 0.0
        if index < len(self._jobs):
            work = min(speed, self._jobs[index][0])
            energy = ENERGY_PRICE * speed * work  # The square of the speed, for work / speed of the step.
            self._jobs[index][0] -= work
            if self._jobs[index][0] <= 0:
                del self._jobs[index]
        waiting = sum(weight for _, weight in self._jobs)
        lost = self._admit(self.np_random.poisson(ARRIVAL_RATE))
        self._steps += 1
        return self._observe(), -(waiting + LOST_JOB_STEPS * lost + energy), False, self._steps >= EPISODE_STEPS, {}

    def _admit(self, count: int) -> float:
        """New jobs take random places in the queue. Returns the weight of those that find none."""
        lost = 0.0
        for _ in range(count):
            size, weight = (SMALLEST * (LARGEST / SMALLEST) ** self.np_random.random(2)).tolist()
            place = self.np_random.random()
            if len(self._jobs) < MOST_JOBS:
                self._jobs.insert(int(place * (len(self._jobs) + 1)), [size, weight])
            else:
                lost += weight
        return lost

    def _observe(self) -> dict[str, Any]:
        mask = np.zeros(MOST_JOBS, np.int8)
        mask[: max(len(self._jobs), 1)] = 1  # With no job, the first choice does nothing.
        return {"jobs": tuple(np.array(self._jobs, np.float32)), "action_mask": mask}


def weighted_shortest_job(observation: dict[str, Any], speed: float = BEST_CONSTANT_SPEED) -> dict[str, Any]:
    """The classic rule: work on the job with the most weight for its remaining size."""
    urgency = [weight / size for size, weight in observation["jobs"]]
    return {"job": int(np.argmax(urgency)) if urgency else 0, "speed": np.array(speed, np.float32)}
