"""What ``"auto"`` stands for among the arguments of an actor-critic algorithm."""

from typing import Any

from alf_lite import nest
from alf_lite.data_structures import ACTION_MASK
from alf_lite.nest import Nest
from alf_lite.schedules import LinearScheduler


def auto_settings(observation_spec: Nest, action_spec: Nest) -> dict[str, Any]:
    """The discount, GAE's lambda and the entropy's weight, by their parameters' names."""
    if not any(spec.is_discrete for spec in nest.flatten(action_spec)):
        return {"gamma": 0.99, "td_lambda": 0.95, "entropy_regularization": 0.0}
    if isinstance(observation_spec, dict):
        observation_spec = [spec for key, spec in observation_spec.items() if key != ACTION_MASK]
    # The values of a table can be learned exactly, so they can look far and be trusted more; on LunarLander, which is
    # no table, that does worse. Without the large early bonus, an action that most states punish, such as Taxi's
    # drop-off, can die out before it is tried where it pays.
    if all(spec.is_discrete and not spec.shape for spec in nest.flatten([observation_spec, action_spec])):
        falling = LinearScheduler("percent", [(0, 0.25), (1, 0)])
        return {"gamma": 0.997, "td_lambda": 0.9, "entropy_regularization": falling}
    return {"gamma": 0.99, "td_lambda": 0.95, "entropy_regularization": 0.01}
