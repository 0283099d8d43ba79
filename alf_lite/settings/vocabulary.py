"""The parameter names that mean the same throughout the package. A docstring need not explain these again."""

_MEANINGS = {
    "observation_spec": "the nest of specs of one observation.",
    "action_spec": "the nest of specs of one action.",
    "input_tensor_spec": "the nest of specs of its input.",
    "input_size": "the number of features that it gets.",
    "env": "the environment.",
    "num_envs": "the size of the batch of environments.",
    "config": "the run's ``TrainerConfig``.",
    "algorithm": "the ``Algorithm``.",
    "actor_network_ctor critic_network_ctor": "makes that network; ``networks.build_network`` has the contract.",
    "actor_optimizer critic_optimizer": "for that network; by default it shares ``optimizer``.",
    "num_critic_replicas": "the number of critics.",
    "gamma": "the discount for each step.",
    "td_lambda": "from 0, for one-step targets, to 1, for whole returns.",
    "rho_clip c_clip": "V-trace's limits on the importance ratio: in each error, and in the trace.",
    "progress_type": "the unit of time: ``'percent'``, from 0 to 1, or ``'env_steps'`` or ``'iterations'``.",
    "fields": "the paths in the observation that it applies to, such as ``['image']``. By default, all that it can.",
    "buffer_size": "how many of the latest episodes are averaged.",
    "outer_rank": "how many leading dimensions are kept. The others are summed.",
    "reward": "``[T, B]``: what the action before each row earned.",
    "discount": "``[T, B]``: 0 where an episode terminated, and else 1.",
    "value": "``[T, B]``: the estimated value of each row.",
    "is_first is_last": "``[T, B]``: the rows that start an episode, or end one.",
    "valid": "``[T, B]``: the rows that count.",
    "dim": "the dimension of each tensor along which it works.",
}
COMMON_MEANINGS = {name: meaning for names, meaning in _MEANINGS.items() for name in names.split()}
