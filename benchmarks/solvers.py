"""PPO on CartPole in each framework, at the sizes of the job ``ppo_256``. Run as a script, it times one of them.

A solver yields its steps so far and a copy of its policy after each iteration. The copies are scored only once it has
ended, so scoring takes none of its time. Each imports its own framework, since Rejax has an environment of its own.
"""

import copy
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

ENVIRONMENTS, LENGTH, BATCH, EPOCHS, RATE, CLIPPING = 256, 32, 2048, 4, 1e-3, 0.5
SOLVED, EPISODES = 475, 100
#: The steps after which a solver has failed; and the seconds of its steady speed, which is measured after those steps.
MOST_STEPS, STEADY_SECONDS = 500_000, 3

#: Each policy gives the likeliest actions for a batch of observations.
Solver = Iterator[tuple[int, Callable[[np.ndarray], Any]]]


def ours(env: str, seed: int) -> Solver:
    from alf_lite import Conf, Policy, RLTrainer, TrainerConfig

    def act(weights: Any, observation: np.ndarray) -> Any:
        if loaded[-1] is not weights:
            trainer.algorithm.load_state_dict(weights)
            loaded[:] = Policy(trainer.algorithm), weights
        return loaded[0](observation)

    loaded: list[Any] = [None]
    conf = Conf(["ppo_base"])
    bindings = {"env_name": env, "num_parallel_environments": ENVIRONMENTS}
    bindings = {f"create_environment.{name}": value for name, value in bindings.items()}
    for key, value in {**bindings, "Adam.lr": RATE, "PPOAlgorithm.entropy_regularization": 0.0}.items():
        conf.bind(key, value)
    sizes = {"unroll_length": LENGTH, "mini_batch_size": BATCH, "num_updates_per_train_iter": EPOCHS}
    settings: dict[str, Any] = {**sizes, "random_seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        with conf.applied():
            trainer = RLTrainer(TrainerConfig(folder, num_env_steps=10**9, device="cpu", num_threads=0, **settings))
        with trainer.started():
            while True:
                trainer.train_iter()
                weights = {name: each.clone() for name, each in trainer.algorithm.state_dict().items()}
                yield trainer._run.env_steps, functools.partial(act, weights)


def rejax(seed: int) -> Solver:
    import jax
    from rejax import PPO

    def act(weights: Any, moments: Any, observation: np.ndarray) -> Any:
        return np.asarray(likeliest(weights, ppo.normalize_obs(moments, observation)))

    sizes = {"num_envs": ENVIRONMENTS, "num_steps": LENGTH, "num_minibatches": ENVIRONMENTS * LENGTH // BATCH}
    settings = {"num_epochs": EPOCHS, "learning_rate": RATE, "max_grad_norm": CLIPPING, "ent_coef": 0.0}
    settings |= {"normalize_observations": True, "normalize_rewards": True}
    ppo = PPO.create(env="CartPole-v1", agent_kwargs={"activation": "tanh"}, **sizes, **settings)
    likeliest = jax.jit(lambda weights, x: ppo.actor.apply(weights, x, method="_action_dist").mode())

    @jax.jit
    def start(key: Any) -> Any:
        """With the types of all later states, so that an iteration is compiled only once."""
        state = ppo.init_state(key)
        state = state.replace(rew_rms_state=jax.tree.map(jax.numpy.float32, state.rew_rms_state))
        return jax.tree.map(lambda each: jax.numpy.asarray(each, jax.numpy.result_type(each)), state)

    state, iterate, steps = start(jax.random.PRNGKey(seed)), jax.jit(ppo.train_iteration), 0
    while steps := steps + ENVIRONMENTS * LENGTH:
        state = jax.block_until_ready(iterate(state))
        assert iterate._cache_size() == 1
        yield steps, functools.partial(act, state.actor_ts.params, state.obs_rms_state)


def baselines(library: str, seed: int) -> Solver:
    from stable_baselines3.common import env_util, vec_env

    def act(weights: Any, moments: Any, observation: np.ndarray) -> Any:
        env.obs_rms = moments
        if library == "sbx":
            model.policy.actor_state = weights
        else:
            model.policy.load_state_dict(weights)
        return model.predict(env.normalize_obs(observation), deterministic=True)[0]

    env = vec_env.VecNormalize(env_util.make_vec_env("CartPole-v1", ENVIRONMENTS, seed=seed))
    sizes = {"n_steps": LENGTH, "batch_size": BATCH, "n_epochs": EPOCHS}
    model = __import__(library).PPO("MlpPolicy", env, RATE, max_grad_norm=CLIPPING, seed=seed, device="cpu", **sizes)
    while model.learn(1, reset_num_timesteps=False):
        weights = model.policy.actor_state if library == "sbx" else copy.deepcopy(model.policy.state_dict())
        yield model.num_timesteps, functools.partial(act, weights, copy.deepcopy(env.obs_rms))


SOLVERS: dict[str, Callable[[int], Solver]] = {
    "tensor task": functools.partial(ours, "alf_lite/TensorCartPole-v0"),
    "Gymnasium": functools.partial(ours, "CartPole-v1"),
    "Rejax": rejax,
    "SBX": functools.partial(baselines, "sbx"),
    "Stable-Baselines3": functools.partial(baselines, "stable_baselines3"),
}


def solves(policy: Callable[[np.ndarray], Any]) -> bool:
    import gymnasium as gym

    env = gym.make_vec("CartPole-v1", EPISODES, "vector_entry_point")
    observation, is_going, lost = env.reset(seed=0)[0], np.ones(EPISODES, bool), 0
    for left in reversed(range(500)):
        observation, _, terminated, _, _ = env.step(policy(observation))
        lost, is_going = lost + left * (is_going & terminated).sum(), is_going & ~terminated
        if lost > (500 - SOLVED) * EPISODES:
            return False
    return True


def main() -> None:
    name, seed, launched, most_steps = sys.argv[1:]
    seen, steady = [], None
    for steps, policy in (solver := SOLVERS[name](int(seed))):
        seconds = time.time() - float(launched)
        if steps <= int(most_steps):
            seen.append((seconds, steps, policy))
        elif seconds - (steady := steady or (seconds, steps))[0] > STEADY_SECONDS:
            break
    assert steady is not None
    solved = next(((seconds, steps) for seconds, steps, policy in seen if solves(policy)), (None, None))
    result = {"seconds": solved[0], "steps": solved[1], "rate": (steps - steady[1]) / (seconds - steady[0])}
    print(json.dumps({"first": seen[0][0], **result}))
    solver.close()


if __name__ == "__main__":
    main()
