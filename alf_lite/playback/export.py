"""A policy, with its transformers and state, as one ONNX file."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_lite.algorithms import Algorithm
from alf_lite.checks.errors import UserError, import_extra
from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.steps import StepType, TimeStep
from alf_lite.engine.collector import Acting, Row
from alf_lite.engine.evaluation import run_episodes
from alf_lite.ops import torch_private
from alf_lite.playback.conversion import keys_not_needed
from alf_lite.storage.run_folder import replacing

_CHECKED_STEPS = 200
_TOLERANCE = 1e-5


class _Step(nn.Module):
    """``predict_step`` on flat tensors, from the raw observation, with the reset on FIRST inside."""

    def __init__(self, algorithm: Algorithm, env: Any) -> None:
        super().__init__()
        self.algorithm, self.acting = algorithm, Acting(algorithm, 1, epsilon_greedy=0.0)
        spec = env.observation_spec()
        self._unread = {key: spec[key] for key in keys_not_needed(algorithm, spec)}
        # torch.export would take a batch of 1 for a constant.
        step = specs.zeros((self.needed(spec), env.action_spec(), env.reward_spec()), (2,))
        state = Acting(algorithm, 2, epsilon_greedy=0.0).initial
        self.example = (torch.ones(2, dtype=torch.bool), *step, state)
        states = [f"state_{index}" for index in range(len(nest.flatten(state)))]
        roots = zip(("is_first", "observation", "prev_action", "reward"), self.example, strict=False)
        self.input_names = [path for root, part in roots for path, _ in nest.flatten_with_paths(part, root)] + states
        actions = [path for path, _ in nest.flatten_with_paths(env.action_spec(), "action")]
        self.output_names = actions + [f"next_{name}" for name in states]

    def needed(self, observation: Nest) -> Nest:
        """Without the keys that only a critic reads."""
        return (
            {key: part for key, part in observation.items() if key not in self._unread} if self._unread else observation
        )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        is_first, observation, prev_action, reward, states = nest.pack_sequence_as(self.example, inputs)
        if self._unread:
            observation |= nest.map_structure(
                lambda spec: spec.zeros().expand(is_first.shape[0], *spec.shape), self._unread
            )
        step_type = torch.where(is_first, StepType.FIRST, StepType.MID).int()
        raw = TimeStep(
            step_type, reward, torch.ones_like(is_first).float(), observation, prev_action, torch.zeros_like(step_type)
        )
        time_step, transform_state, state = self.acting.see(raw, states)
        step = self.acting.act(time_step, state)
        return tuple(leaf.clone() for leaf in nest.flatten((step.output, transform_state, step.state)))


def export_onnx(algorithm: Algorithm, env: Any, path: Path) -> float:
    """Write the file, once onnxruntime has matched ``play`` with it; returns the largest difference."""
    runtime = [import_extra(module, "onnx") for module in ("onnx", "onnxscript", "onnxruntime")][-1]
    step = _Step(algorithm.cpu(), env).eval()
    inputs = tuple(nest.flatten(step.example))
    with _tracing():
        program = torch.onnx.export(
            step,
            inputs,
            input_names=step.input_names,
            output_names=step.output_names,
            dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
            dynamo=True,
        )
    assert program is not None
    model = program.model_proto.SerializeToString()
    difference = _difference_from_play(runtime.InferenceSession(model, providers=["CPUExecutionProvider"]), step, env)
    if not difference <= _TOLERANCE:
        raise UserError(
            f"the exported actions differ from play's by {difference:.2g}, so nothing was written. "
            f"{algorithm.name}.predict_step must be deterministic when epsilon_greedy is 0."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(model)
    return difference


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Quiet, and without the checks of a distribution's arguments, which branch on values and cannot be traced."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    validates = torch_private.validates_arguments()
    Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            yield
    finally:
        Distribution.set_default_validate_args(validates)


def _difference_from_play(session: Any, step: _Step, env: Any) -> float:
    """Relative to the action's size where that is above 1."""
    state = [leaf.numpy().repeat(env.batch_size, 0) for leaf in nest.flatten(step.acting.initial)]
    differences = [0.0]

    def compare(row: Row, playing: list[int]) -> None:
        raw, actions = row.raw, [leaf.numpy() for leaf in nest.flatten(row.policy_step.output)]
        inputs = raw.is_first(), step.needed(raw.observation), raw.prev_action, raw.reward
        given = [leaf.numpy() for leaf in nest.flatten(inputs)]
        feed = dict(zip(step.input_names, given + state, strict=True))
        outputs = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        state[:] = outputs[len(actions) :]
        differences.extend(
            float((abs(ours - theirs) / np.maximum(abs(theirs), 1)).max())
            for ours, theirs in zip(outputs, actions, strict=False)
        )

    run_episodes(env, step.algorithm, 0.0, 0, num_steps=_CHECKED_STEPS, observer=compare)
    return float(np.max(differences))
