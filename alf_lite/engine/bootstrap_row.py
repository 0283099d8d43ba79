"""``BootstrapRow``: gives the last row of a user's own ``unroll`` its successor, so that no transition is lost."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import STORED_FIELDS, Experience, TimeStep, make_experience
from alf_lite.engine.collector import Acting
from alf_lite.engine.debugging import after_each_call
from alf_lite.ops import tensors
from alf_lite.ops.sequences import select_rows


class BootstrapRow:
    """It watches what the override gets from the environment, the transformers and ``rollout_step``.

    If the rows are just that, the next row is made in the same way. Otherwise only the override can make it, so the
    last row bootstraps, and is trained on at the head of the next unroll.
    """

    def __init__(self, algorithm: Any, env: Any, copied: Callable[[Any], Any]) -> None:
        self._algorithm, self._env, self._copied = algorithm, env, copied
        self._acting = Acting(algorithm, env.batch_size)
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
            for owner, methods in (
                (self._env, ("reset", "step")),
                (self._algorithm, ("transform_timestep", "rollout_step")),
            ):
                for method in methods:
                    stack.enter_context(after_each_call(owner, method, functools.partial(note, method)))
            yield

    def opens_with_a_repeat(self) -> bool:
        """Whether the override's first row is the one with which it closed the unroll before."""
        return self._was_closed and bool(self._results("step")) and not self._results("reset")

    def added(self, raw: Experience, seen: Experience) -> tuple[Experience, Experience]:
        """The rows, of which now only the last lacks a successor. ``seen`` keeps its graph."""
        count, acts = len(seen.valid), [name for name, _ in self._calls if name in ("step", "rollout_step")]
        self._was_closed = acts.count("step") < count or (acts.count("rollout_step") == count and acts[-1] != "step")
        if self._was_closed:  # The last row's action has not been executed.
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
            and are_equal(seen.rollout_info, tensors.stack([step.info for step in acted]), _are_close)
            and all(_ends_with(rows, own) for rows, own in steps if own)
        )

    def _next(self, rows: Experience) -> tuple[Experience, Experience]:
        raw, transformed = self._results("step")[-1], self._results("transform_timestep")
        states = transformed[-1][1] if transformed else self._acting.initial[0], self._results("rollout_step")[-1].state
        seen, _, state = self._acting.see(raw, states)
        step, state = self._acting.act(seen, state), rows.state if nest.is_empty(rows.state) else state
        return tensors.stack([(tensors.detach(make_experience(raw, step, state)), make_experience(seen, step, state))])

    def _info_of(self, row: Experience) -> Nest:
        """The graph that collected it is of weights that have moved since."""
        return self._algorithm.train_sequence(row, self._algorithm.get_stored_train_state(row))

    @torch.no_grad()
    def _refuse_an_info_that_cannot_be_recomputed(self, row: Experience) -> None:
        if not are_equal(self._info_of(row), row.rollout_info, _are_close):
            raise UserError(
                f"{type(self._algorithm).__name__}.unroll changes its steps, and train_step does not give their info "
                "again, so its last transition would be lost. Return one more row, whose action is not executed."
            )


def _ends_with(rows: Experience, steps: list[TimeStep]) -> bool:
    last = select_rows(rows[STORED_FIELDS], slice(-len(steps), None))
    return are_equal(last, tensors.stack([step[STORED_FIELDS] for step in steps]))


def _are_close(first: Tensor, second: Tensor) -> bool:
    """A distribution normalises its parameters anew whenever it is stacked."""
    return torch.allclose(first.float(), second.float(), rtol=1e-3, atol=1e-3, equal_nan=True)


def are_equal(first: Nest, second: Nest, equal: Callable[..., bool] = torch.equal) -> bool:
    ours, theirs = tensors.take_apart(first)[0], tensors.take_apart(second)[0]
    return [each.shape for each in ours] == [each.shape for each in theirs] and all(map(equal, ours, theirs))
