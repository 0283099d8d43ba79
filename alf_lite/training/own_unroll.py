"""``OwnUnroll``: the rollout of an algorithm that overrides ``unroll``."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from alf_lite import nest, specs
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.data_structures import STORED_FIELDS, AlgStep, Experience, TimeStep, make_experience
from alf_lite.environments.base import Environment
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows
from alf_lite.sources.base import Unroll, info_keys_of
from alf_lite.training.episodes import EpisodeTracker, RolloutStats
from alf_lite.training.rollout import PolicyRunner, Rollout


class BootstrapStep:
    """It watches what the override gets from the environment, the transformers and ``rollout_step``.

    If it returns just that, the next step is made in the same way. Otherwise only the override can make it, so the
    last step bootstraps, and is trained on at the head of the next unroll.
    """

    def __init__(self, algorithm: Algorithm, env: Environment, copied: Callable[[Any], Any]) -> None:
        self._algorithm, self._env, self._copied = algorithm, env, copied
        self._runner = PolicyRunner(algorithm, env.batch_size)
        self._calls: list[tuple[str, Any]] = []
        self._latest: list[TimeStep] = []
        self._held: tuple[Experience, Experience] | None = None
        self._was_closed = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def note(method: str, result: Any) -> None:
            self._calls.append((method, self._copied(result) if method in ("reset", "step") else result))

        self._latest, self._calls = [*self._latest, *self._results("reset", "step")][-1:], []
        with contextlib.ExitStack() as stack:
            for method in ("reset", "step", "transform_timestep", "rollout_step"):
                owner = self._env if method in ("reset", "step") else self._algorithm
                stack.enter_context(after_each_call(owner, method, functools.partial(note, method)))
            yield

    def opens_with_a_repeat(self) -> bool:
        """Whether the override's first step is the one with which it closed the unroll before."""
        return self._was_closed and bool(self._results("step")) and not self._results("reset")

    def added(self, raw: Experience, seen: Experience) -> tuple[Experience, Experience]:
        """The steps, of which now only the last lacks a successor. ``seen`` keeps its graph."""
        count, acts = len(seen.valid), [name for name, _ in self._calls if name in ("step", "rollout_step")]
        self._was_closed = acts.count("step") < count or (acts.count("rollout_step") == count and acts[-1] != "step")
        if self._was_closed:  # The last step's action has not been executed.
            self._held = None
            return raw, seen
        if self._held is None and self._are_as_watched(raw, seen):
            return tensors.concat([(raw, seen), self._next(seen)], 0)
        before, self._held = self._held, select_rows((raw, tensors.detach(seen)), slice(-1, None))
        if torch.is_grad_enabled():
            self._refuse_an_info_that_cannot_be_recomputed(self._held[1])
        if before is None:
            return raw, seen
        valid = before[1].valid & ~seen.is_first()[:1]
        info = self._info_of(before[1]) if torch.is_grad_enabled() else before[1].rollout_info
        head = before[0]._replace(valid=valid), before[1]._replace(valid=valid, rollout_info=info)
        return tensors.concat([head, (raw, seen)], 0)

    def _results(self, *methods: str) -> list[Any]:
        return [result for name, result in self._calls if name in methods]

    def _are_as_watched(self, raw: Experience, seen: Experience) -> bool:
        count, acted, transformed = len(seen.valid), self._results("rollout_step"), self._results("transform_timestep")
        if len(self._results("step")) != count or len(acted) != count or len(transformed) not in (0, count):
            return False
        given = [*self._latest, *self._results("reset", "step")][-count - 1 : -1]
        steps = (raw, given), (seen, [step for step, _ in transformed] or given)
        return (
            (nest.is_empty(seen.state) or nest.structure(seen.state) == nest.structure(acted[-1].state))
            and are_equal(seen.rollout_info, tensors.stack([step.info for step in acted]), are_close)
            and all(_ends_with(whole, own) for whole, own in steps if own)
        )

    def _next(self, before: Experience) -> tuple[Experience, Experience]:
        raw, transformed = self._results("step")[-1], self._results("transform_timestep")
        states = transformed[-1][1] if transformed else self._runner.initial[0], self._results("rollout_step")[-1].state
        seen, _, state = self._runner.see(raw, states)
        step, state = self._runner.act(seen, state), before.state if nest.is_empty(before.state) else state
        info = {key: raw.env_info[key] for key in before.env_info} or ()
        made = [make_experience(each, step, state)._replace(env_info=info) for each in (raw, seen)]
        return tensors.stack([(tensors.detach(made[0]), made[1])])

    def _info_of(self, step: Experience) -> Nest:
        """The graph that collected it is of weights that have moved since."""
        return self._algorithm.train_sequence(step, self._algorithm.get_stored_train_state(step))

    @torch.no_grad()
    def _refuse_an_info_that_cannot_be_recomputed(self, step: Experience) -> None:
        if not are_equal(self._info_of(step), step.rollout_info, are_close):
            raise UserError(
                f"{type(self._algorithm).__name__}.unroll changes its steps, and train_step does not give their info "
                "again, so its last transition would be lost. Return one more step, whose action is not executed."
            )


def _ends_with(experience: Experience, steps: list[TimeStep]) -> bool:
    last = select_rows(experience[STORED_FIELDS], slice(-len(steps), None))
    return are_equal(last, tensors.stack([step[STORED_FIELDS] for step in steps]))


def are_close(first: Tensor, second: Tensor) -> bool:
    """A distribution normalises its parameters anew whenever it is stacked."""
    return torch.allclose(first.float(), second.float(), rtol=1e-3, atol=1e-3, equal_nan=True)


def are_equal(first: Nest, second: Nest, equal: Callable[..., bool] = torch.equal) -> bool:
    ours, theirs = tensors.take_apart(first)[0], tensors.take_apart(second)[0]
    return [each.shape for each in ours] == [each.shape for each in theirs] and all(map(equal, ours, theirs))


class OwnUnroll:
    """Trains on what the algorithm's ``unroll`` returns: the base class's steps with changes, or steps of its own."""

    def __init__(self, algorithm: Algorithm, rollout: Rollout) -> None:
        self._algorithm, self._run = algorithm, run_of(algorithm)
        self._rollout, self._recorder = rollout, rollout.recorder
        self._name, self._tracker = f"{type(algorithm).__name__}.unroll", EpisodeTracker(algorithm, self._run.env)
        # While the override runs: how the iteration wants its steps, and what the base class has collected.
        self._options: tuple[bool, bool, bool] | None = None
        self._collected: list[tuple[Unroll, RolloutStats]] = []
        # What the override has given to ``observe_for_metrics`` and ``observe_for_replay``.
        self._for_metrics: list[TimeStep] = []
        self._for_replay: list[Experience] = []

    def collect(self, length: int, with_graph: bool, bootstrap: bool) -> tuple[Unroll, RolloutStats]:
        complete_episodes = self._run.config.complete_episodes
        self._options = with_graph, bootstrap, complete_episodes
        self._collected, self._for_metrics, self._for_replay = [], [], []
        watching = self._bootstrap_step.watching() if bootstrap else contextlib.nullcontext()
        try:
            with torch.set_grad_enabled(with_graph), watching:
                returned = self._algorithm.unroll(length)
        finally:
            self._options = None
        if not isinstance(returned, Experience) or len(self._collected) > 1:
            raise UserError(f"{self._name} must return an Experience, and call super().unroll at most once.")
        if self._collected and (self._for_metrics or self._for_replay):
            raise UserError(f"{self._name} calls super().unroll, which already observes its steps.")
        if not self._collected:
            if complete_episodes:
                raise UserError(f"{self._name} must call super().unroll for TrainerConfig.complete_episodes to apply.")
            with torch.set_grad_enabled(with_graph):
                return self._written(returned, bootstrap)
        graph = returned.rollout_info if with_graph else None
        if with_graph:
            returned = returned._replace(rollout_info=tensors.detach(graph))
        unroll, stats = self._changed(returned, bootstrap)
        return unroll._replace(train_info=graph), stats

    def of_the_base_class(self, length: int) -> Unroll | None:
        """What ``super().unroll`` gives the override while training runs it, and else ``None``."""
        if self._options is None:
            return None
        with torch.set_grad_enabled(self._options[0]):
            unroll = self._rollout.unroll(length, *self._options[1:])
        self._collected.append((unroll, self._rollout.stats(unroll)))
        return unroll

    def observe(self, step: TimeStep | Experience) -> None:
        """A time step is for the metrics, and experience is for replay."""
        if self._options and isinstance(step, Experience):
            self._for_replay.append(self._kept(step))
        elif self._options and isinstance(step, TimeStep):
            self._for_metrics.append(self._kept(step.untransformed or step))

    @functools.cached_property
    def _bootstrap_step(self) -> BootstrapStep:
        return BootstrapStep(self._algorithm, self._run.env, self._kept)

    def _kept(self, values: Any) -> Any:
        """A copy, because an environment may write its next step into the same tensors."""

        def copied(leaf: Any) -> Any:
            is_ours = isinstance(leaf, Tensor | torch.distributions.Distribution)
            return tensors.map_tensors(lambda each: each.detach().to(device, copy=True), leaf) if is_ours else leaf

        device = self._algorithm.device
        return nest.map_structure(copied, values)

    def _changed(self, returned: Experience, bootstrap: bool) -> tuple[Unroll, RolloutStats]:
        """A change also reaches the raw steps, which replay stores, where no transformer lies between the two."""
        unroll, stats = self._collected.pop()
        changes = {}
        for field, raw, seen, new in zip(Experience._fields, unroll.raw, unroll.experience, returned, strict=True):
            if raw is seen:
                changes[field] = new
            elif new is not seen and not bootstrap:
                raise UserError(
                    f"{self._name} changed the transformed {field}, but replay stores the raw one. Make that change "
                    "in preprocess_experience."
                )
        return unroll._replace(raw=unroll.raw._replace(**changes), experience=returned), stats

    def _written(self, returned: Experience, bootstrap: bool) -> tuple[Unroll, RolloutStats]:
        """Whatever the override did not observe is taken from the steps that it returned."""
        if getattr(self._run.env, "pauses", False):
            raise UserError(
                f"{self._name} steps a simulator that pauses between episodes. Call super().unroll, which leaves the "
                "pauses out, or use the autoreset mode NEXT_STEP."
            )
        seen = _with_valid(returned)
        raw = _with_valid(tensors.stack(self._for_replay)) if self._for_replay else tensors.detach(seen)
        for key in set(info_keys_of(self._algorithm)) - ({*seen.env_info} & {*raw.env_info}):
            raise UserError(f"{self._name} must set env_info in the experience that it makes, with {key!r}.")
        if len(getattr(self._algorithm.data_transformer, "stages", ())):
            self._refuse_transformed(raw, seen)
        first = int(bootstrap and not self._for_replay and self._bootstrap_step.opens_with_a_repeat())
        self._count(select_rows(raw, slice(first, None)))
        length = len(raw.valid)
        if bootstrap:
            raw, seen = self._bootstrap_step.added(raw, seen)
            if len(seen.valid) < 2:
                raise UserError(f"{self._name} returned one step, which only bootstraps. Raise its unroll_length.")
            raw, seen, length = _closed(raw), _closed(seen), min(length, len(seen.valid) - 1)
        graph = seen.rollout_info if torch.is_grad_enabled() else None
        unroll = Unroll(raw, tensors.detach(seen), length, graph)
        return unroll, self._tracker.stats(unroll.experience, self._recorder.finished() if self._recorder else ())

    def _count(self, raw: Experience) -> None:
        needs_steps = self._recorder or not self._for_metrics
        taken = [select_rows(raw, time) for time in range(len(raw.valid))] if needs_steps else []
        steps = self._for_metrics or [each.time_step() for each in taken]
        for step in steps:
            self._tracker.add(step)
        self._tracker.settle()
        if self._recorder:
            infos = [step.env_info for step in steps] if len(steps) == len(taken) else [()] * len(taken)
            for each, info in zip(taken, infos, strict=True):
                step = each.time_step()._replace(env_info=info)
                self._recorder.add(step, AlgStep(each.action, (), each.rollout_info))

    @torch.no_grad()
    def _refuse_transformed(self, raw: Experience, seen: Experience) -> None:
        """Replay would transform such steps a second time, and a normaliser would learn from its own output."""
        algorithm, env = self._algorithm, self._run.env
        given, returned = (select_rows(each.time_step(), -1) for each in (raw, seen))
        if self._for_replay and not specs.mismatches(given.observation, env.observation_spec(), (env.batch_size,), ""):
            expected, _ = algorithm.transform_timestep(given, algorithm.get_initial_transform_state(env.batch_size))
            fields = zip(given[STORED_FIELDS], returned[STORED_FIELDS], expected[STORED_FIELDS], strict=True)
            if all(are_equal(own, wanted) or not are_equal(own, theirs) for own, theirs, wanted in fields):
                return
        raise UserError(
            f"with data transformers, {self._name} must return the steps that transform_timestep gives, and pass the "
            "untransformed ones to observe_for_replay."
        )


def _with_valid(steps: Experience) -> Experience:
    return steps if isinstance(steps.valid, Tensor) else steps._replace(valid=~steps.is_last())


def _closed(steps: Experience) -> Experience:
    return steps._replace(valid=torch.cat([steps.valid[:-1], torch.zeros_like(steps.valid[-1:])]))


@contextlib.contextmanager
def after_each_call(owner: Any, method: str, check: Callable[[Any], None]) -> Iterator[None]:
    """Within the block, ``check`` sees each result of the method."""
    original, is_own = getattr(owner, method), method in vars(owner)

    def checked(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        check(result)
        return result

    setattr(owner, method, checked)
    try:
        yield
    finally:
        setattr(owner, method, original) if is_own else delattr(owner, method)
