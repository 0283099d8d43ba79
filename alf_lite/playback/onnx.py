"""A policy, with its transformers and state, as one ONNX file."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_lite import nest, specs
from alf_lite.algorithm import run_of
from alf_lite.algorithms import Algorithm
from alf_lite.data_structures import StepType, TimeStep
from alf_lite.environments.spaces import Leaf
from alf_lite.errors import UserError, import_extra
from alf_lite.metrics import finite
from alf_lite.nest import Nest
from alf_lite.ops.tensors import where
from alf_lite.playback.conversion import Conversion, keys_not_needed
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.system.files import replacing
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.rollout import PolicyRunner, RolloutStep

_CHECKED_STEPS, _TOLERANCE = 200, 1e-5


class RandomSteps(StoredSpecs):
    """Random observations to check an export on, where the run's environment is not at hand."""

    _EPISODE_LENGTH = 20

    def reset(self) -> TimeStep:
        self._count = -1
        return self.step(specs.zeros(self.action, (self.batch_size,)))

    def step(self, action: Nest) -> TimeStep:
        self._count, size = (self._count + 1) % self._EPISODE_LENGTH, (self.batch_size,)
        kind = {0: StepType.FIRST, self._EPISODE_LENGTH - 1: StepType.LAST}.get(self._count, StepType.MID)
        observation, reward = nest.map_structure(lambda spec: spec.sample(size), (self.observation, self.reward))
        step_type, env_id = torch.full(size, kind, dtype=torch.int32), torch.arange(*size, dtype=torch.int32)
        return TimeStep(step_type, reward * bool(self._count), torch.ones(size), observation, action, env_id)


class _Step(nn.Module):
    """``predict_step`` on flat tensors, from the raw observation to the action that the environment gets.

    In training, a policy sees its previous action unclipped. The state therefore ends with that action.
    """

    def __init__(self, algorithm: Algorithm, env: Any) -> None:
        super().__init__()
        self.algorithm, self.acting = algorithm, PolicyRunner(algorithm, 1, epsilon_greedy=0.0)
        spec = env.observation_spec()
        self._unread = {key: spec[key] for key in keys_not_needed(algorithm, spec)}
        self.action_leaves = Conversion(env, []).action_leaves
        self._bounds = [_inner_bounds(leaf) for leaf in self.action_leaves]
        # torch.export would take a batch of 1 for a constant.
        step = specs.zeros((self.needed(spec), env.action_spec(), env.reward_spec()), (2,))
        state = PolicyRunner(algorithm, 2, epsilon_greedy=0.0).initial, specs.zeros(env.action_spec(), (2,))
        self.example = (torch.ones(2, dtype=torch.bool), *step, state)
        states = [f"state_{index}" for index in range(len(nest.flatten(state)))]
        roots = zip(("is_first", "observation", "prev_action", "reward"), self.example, strict=False)
        self.input_names = [path for root, part in roots for path, _ in nest.flatten_with_paths(part, root)] + states
        actions = [path for path, _ in nest.flatten_with_paths(env.action_spec(), "action")]
        self.output_names = actions + [f"next_{name}" for name in states]

    def needed(self, observation: Nest) -> Nest:
        """Without the keys that only a critic reads."""
        return (
            {key: observation[key] for key in observation if key not in self._unread} if self._unread else observation
        )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        is_first, observation, executed, reward, (states, chosen) = nest.pack_sequence_as(self.example, inputs)
        size = is_first.shape[0]
        if self._unread:
            observation |= nest.map_structure(lambda spec: spec.zeros().expand(size, *spec.shape), self._unread)
        is_own = nest.map_structure(torch.eq, executed, self._clipped(chosen))
        last = reward, nest.map_structure(torch.where, is_own, chosen, executed)
        reward, prev_action = where(is_first, nest.map_structure(torch.zeros_like, last), last)
        step_type = torch.where(is_first, StepType.FIRST, StepType.MID).int()
        raw = TimeStep(step_type, reward, torch.ones(size), observation, prev_action, torch.arange(size).int())
        time_step, transform_state, state = self.acting.see(raw, states)
        step = self.acting.act(time_step, state)
        action = nest.map_structure(lambda own, like: own.to(like.dtype), step.output, chosen)
        outputs = self._clipped(action), transform_state, step.state, action
        return tuple(leaf.clone() for leaf in nest.flatten(outputs))

    def _clipped(self, action: Nest) -> Nest:
        pairs = zip(nest.flatten(action), self._bounds, strict=True)
        leaves = [each if each.dtype == torch.bool else each.maximum(low).minimum(high) for each, (low, high) in pairs]
        return nest.pack_sequence_as(action, leaves)


def _inner_bounds(leaf: Leaf) -> list[Tensor]:
    """Rounded inwards, since float32's 0.1 lies outside a float64 space that ends at 0.1."""
    ends = (leaf.low, leaf.high), (leaf.high, leaf.low)
    if leaf.dtype.kind == "f":
        return [torch.tensor(np.where(leaf.members(end) == end, end, np.nextafter(end, other))) for end, other in ends]
    return [torch.tensor(end) for end, _ in ends]


def export_onnx(algorithm: Algorithm, env: Any, path: Path) -> float:
    """Write the file, once onnxruntime has matched ``play`` with it; returns the largest difference.

    The algorithm stays on its device, and the caller's random streams stay where they were.
    """
    runtime = [import_extra(module, "onnx") for module in ("onnx", "onnxscript", "onnxruntime")][-1]
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as {path / 'policy.onnx'}.")
    algorithm = copy.deepcopy(algorithm).cpu().eval()
    run = run_of(algorithm)
    with ForkedGenerators(), run.active(stays=False), run.bindings.applied():
        torch.manual_seed(0)
        step = _Step(algorithm, env).eval()
        proto = _traced(step)
        proto.metadata_props.add(key="spaces", value=json.dumps(_spaces_in(proto.graph, env)))
        model = proto.SerializeToString()
        session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
        difference = _difference_from_play(session, step, env)
    if not difference <= _TOLERANCE:
        raise UserError(
            f"the exported actions differ from play's by {difference:.2g}, so nothing was written. "
            f"{algorithm.name}.predict_step must be deterministic when epsilon_greedy is 0."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(model)
    return difference


def _traced(step: _Step) -> Any:
    inputs = tuple(nest.flatten(step.example))
    names: dict[str, Any] = {"input_names": step.input_names, "output_names": step.output_names}
    try:
        with _tracing(), torch.no_grad():
            shapes = tuple({0: "batch"} for _ in inputs)
            exported = torch.onnx.export(step, inputs, dynamic_shapes=(shapes,), dynamo=True, **names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"{step.algorithm.name}.predict_step cannot be exported ({cause}). It must be tensor operations that ONNX "
            "has, with no branch on their values. Otherwise pickle the policy."
        ) from error
    assert exported is not None
    # A policy that does not read its previous action needs no state for it.
    graph, count = exported.model.graph, len(step.action_leaves)
    for kept, following in list(zip(graph.inputs[-count:], graph.outputs[-count:], strict=True))[::-1]:
        if kept.uses():
            break
        graph.inputs.remove(kept)
        graph.outputs.remove(following)
    for unread in [each for each in graph.inputs if not each.uses() and not str(each.name).startswith("state_")]:
        if len(graph.inputs) > 1:  # One gives the batch's size.
            graph.inputs.remove(unread)
    return exported.model_proto


def _spaces_in(graph: Any, env: Any) -> dict[str, Any]:
    """The shape, dtype and bounds of each observation that the file takes, and of each action. ``None`` is no bound."""

    def described(spec: specs.TensorSpec) -> dict[str, Any]:
        bounds = spec.bounds() if isinstance(spec, specs.BoundedTensorSpec) else (None, None)
        low, high = (None if each is None else finite(_short(each).tolist()) for each in bounds)
        return {"shape": spec.shape, "dtype": str(spec.dtype).removeprefix("torch."), "low": low, "high": high}

    named = nest.flatten_with_paths({"observation": env.observation_spec(), "action": env.action_spec()})
    present = {each.name for each in (*graph.input, *graph.output)}
    return {path: described(spec) for path, spec in named if path in present}


def _short(bound: Tensor) -> Tensor:
    return bound.min() if bound.numel() and bound.min() == bound.max() else bound


@contextmanager
def _tracing() -> Iterator[None]:
    """Quiet, and without the checks of a distribution's arguments, which branch on values and cannot be traced."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    validates, quiet = Distribution._validate_args, io.StringIO()
    Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(quiet), redirect_stderr(quiet):
            yield
    finally:
        Distribution.set_default_validate_args(validates)


def _difference_from_play(session: Any, step: _Step, env: Any) -> float:
    """From the action that the environment gets, relative to its size where that is above 1.

    The file is fed its own last action and state, as it is in use.
    """
    wanted, count = {each.name for each in session.get_inputs()}, len(step.action_leaves)
    _, _, action, _, state = step.example
    last = [leaf[:1].numpy().repeat(env.batch_size, 0) for leaf in nest.flatten((action, state))]
    differences = [0.0]

    def compare(played: RolloutStep, playing: list[int]) -> None:
        raw = played.raw
        given = [leaf.numpy(force=True) for leaf in nest.flatten((raw.is_first(), step.needed(raw.observation)))]
        feed = zip(step.input_names, [*given, *last[:count], raw.reward.numpy(force=True), *last[count:]], strict=False)
        last[:] = session.run(None, {name: value for name, value in feed if name in wanted})
        for ours, leaf, chosen in zip(last, step.action_leaves, nest.flatten(played.policy_step.output), strict=False):
            theirs = leaf.members(chosen.numpy()).astype(float)
            differences.append((abs(ours - theirs) / np.maximum(abs(theirs), 1)).max())

    run_episodes(env, step.algorithm, 0.0, 0, num_steps=_CHECKED_STEPS, observer=compare)
    return float(np.max(differences))
