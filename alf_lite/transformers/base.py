"""The transformer interface, and chains of transformers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.data_structures import ACTION_MASK, Experience, TimeStep
from alf_lite.errors import UserError
from alf_lite.metrics import Episode
from alf_lite.nest import Nest
from alf_lite.specs import TensorSpec

Fields = Sequence[str | int] | None


class DataTransformer(nn.Module):
    """Changes steps on their way to the algorithm. One without state overrides ``transform``.

    One with state overrides ``transform_timestep`` for live steps and ``transform_experience`` for
    replayed ones, which come with ``history_length`` earlier steps in front to rebuild that state from.

    Args:
        observation_spec: the nest of specs of the observation that it gets.
    """

    history_length = 0
    learns = False
    #: Whether replay may keep its output in place of its input. It must then leave its own output as it is.
    shrinks = False
    #: The keys of ``env_info`` that it reads. They must be among the ``info_keys``.
    env_info_keys: Sequence[str] = ()

    def __init__(self, observation_spec: Nest = ()) -> None:
        super().__init__()
        self.transformed_observation_spec = observation_spec
        self.state_spec: Nest = ()

    def transform(self, steps: Any) -> Any:
        """Transform a ``TimeStep`` or an ``Experience``."""
        return steps

    def transform_timestep(self, time_step: TimeStep, state: Nest) -> tuple[TimeStep, Nest]:
        return self.transform(time_step), state

    def transform_experience(self, experience: Experience) -> Experience:
        return self.transform(experience)

    def observe(self, experience: Experience) -> None:
        """With ``learns`` set: take in each collected step once, after the iteration has trained on it."""

    def observe_episode(self, episode: Episode) -> None:
        """Take in each training episode as it ends."""

    def observe_evaluation(self, episodes: Sequence[Episode]) -> None:
        """Take in the episodes of an evaluation."""

    def describe_training(self) -> dict[str, float]:
        """Further numbers for each line of ``metrics.jsonl``."""
        return {}

    def unscaled(self, value: Tensor) -> Tensor:
        """A sum of the rewards that it gives, in the units of those that it gets."""
        return value


class SequentialDataTransformer(DataTransformer):
    """Transformers applied in order.

    Args:
        ctors, observation_spec: each makes a transformer from the spec of its input; and the first one's spec.
    """

    def __init__(self, ctors: Sequence[Any], observation_spec: Nest) -> None:
        stages = []
        for ctor in ctors:
            stages.append(ctor(observation_spec))
            observation_spec = stages[-1].transformed_observation_spec
        super().__init__(observation_spec)
        self.stages = nn.ModuleList(stages)
        self._stages: list[DataTransformer] = stages
        self.state_spec = tuple(stage.state_spec for stage in stages)
        self.history_length = sum(stage.history_length for stage in stages)
        self.learns = any(stage.learns for stage in stages)
        self.env_info_keys = [key for stage in stages for key in stage.env_info_keys]

    def transform_timestep(self, time_step: TimeStep, state: Nest) -> tuple[TimeStep, Nest]:
        new_state = []
        for stage, own in zip(self._stages, state, strict=True):
            time_step, own = stage.transform_timestep(time_step, own)
            new_state.append(own)
        return time_step, tuple(new_state)

    def transform_experience(self, experience: Experience) -> Experience:
        for stage in self._stages:
            experience = stage.transform_experience(experience)
        return experience

    def observe_episode(self, episode: Episode) -> None:
        for stage in self._stages:
            stage.observe_episode(episode)

    def observe_evaluation(self, episodes: Sequence[Episode]) -> None:
        for stage in self._stages:
            stage.observe_evaluation(episodes)

    def describe_training(self) -> dict[str, float]:
        return {name: value for stage in self._stages for name, value in stage.describe_training().items()}

    def unscaled(self, value: Tensor) -> Tensor:
        for stage in reversed(self._stages):
            value = stage.unscaled(value)
        return value

    def as_stored(self, raw: Experience) -> Experience:
        """What replay keeps of raw steps."""
        return self._stages[0].transform(raw) if self._stages and self._stages[0].shrinks else raw

    def stored_spec(self, raw_spec: Nest) -> Nest:
        """The spec of the observation in those."""
        return self._stages[0].transformed_observation_spec if self._stages and self._stages[0].shrinks else raw_spec

    def observe(self, experience: Experience) -> None:
        for index, stage in enumerate(self._stages):
            if stage.learns:
                stage.observe(experience)
            if any(later.learns for later in self._stages[index + 1 :]):
                experience = stage.transform_experience(experience)


def presence(steps: Experience | TimeStep) -> Tensor:
    """For each step, whether it is not that of an absent agent."""
    return (steps.env_id if isinstance(steps.env_id, Tensor) else torch.zeros_like(steps.step_type)) >= 0


def create_data_transformer(ctor: Any, observation_spec: Nest, *last: Any) -> SequentialDataTransformer:
    """The chain that ``TrainerConfig.data_transformer_ctor`` names, as nothing, one or a list; and then ``last``."""
    return SequentialDataTransformer([*([ctor] if callable(ctor) else ctor or []), *last], observation_spec)


class LeafTransformer(DataTransformer):
    """Works on some leaves of the observation: those named, else those that ``suits`` it. ``specs`` has theirs."""

    def __init__(self, observation_spec: Nest, fields: Fields, suits: Callable[[str, TensorSpec], bool]) -> None:
        super().__init__()
        named = nest.flatten_with_paths(observation_spec)
        for field in fields or ():
            if not any(_lies_under(path, [field]) for path, _ in named):
                raise UserError(f"the observation has no field {field!r}, only {[path for path, _ in named]}.")
        self._layout, self.specs = nest.structure(observation_spec), dict[int, TensorSpec]()
        for index, (path, spec) in enumerate(named):
            if _lies_under(path, fields) if fields else suits(path, spec) and not _lies_under(path, [ACTION_MASK]):
                self.specs[index] = spec

    def chosen(self, observation: Nest) -> list[Tensor]:
        leaves = nest.flatten(observation)
        return [leaves[index] for index in self.specs]

    def rebuilt(self, observation: Nest, chosen: Sequence[Any]) -> Nest:
        leaves = nest.flatten(observation)
        for index, leaf in zip(self.specs, chosen, strict=True):
            leaves[index] = leaf
        return self._layout.unflatten(leaves)


def _lies_under(path: str, fields: Sequence[str | int]) -> bool:
    """A field that is no string is a key or an index of the observation itself."""
    names = (field if isinstance(field, str) else f"[{field}]" for field in fields)
    return any(path == name or path.startswith((f"{name}.", f"{name}[")) for name in names)
