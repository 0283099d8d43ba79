"""Whether an on-policy update may run the policy again, as a compiled one must, in place of the rollout's graph."""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from alf_lite.algorithm import Algorithm
from alf_lite.compile.tracer import Repeated, Trace, trace_call, written_by
from alf_lite.data_structures import Experience
from alf_lite.nest import Nest
from alf_lite.system.seeds import ForkedGenerators
from alf_lite.training.own_unroll import are_close, are_equal


@torch.no_grad()
def why_not_recomputable(algorithm: Algorithm, steps: Experience, info: Nest) -> str | None:
    """``info`` is what the rollout gave for those steps. A copy runs on them, so that the run stays as it is."""
    with ForkedGenerators():
        try:
            twin = copy.deepcopy(algorithm)
            state = twin.get_stored_train_state(steps)
            again, trace = trace_call(lambda _: twin.train_sequence(steps, state), [], algorithm.device)
        except Exception as error:
            return f"a copy of {algorithm.name} cannot run train_sequence: {error!r}"
    if trace.refusal or not (are_equal(info, again, are_close) and _is_repeatable(trace)):
        return trace.refusal or (
            "train_sequence does not give the rollout's info again. If that depends on the sampled action, define a "
            "train_step that reads experience.action"
        )
    return None


def _is_repeatable(trace: Trace) -> bool:
    """Whether it changes none of its inputs, and no random number reaches its results."""
    memory: dict[fx.Node, fx.Node] = {}
    random: set[fx.Node] = set()
    for node in _nodes_in(trace.graph, memory):
        sources = [memory[each] for each in node.all_input_nodes]
        is_random = not random.isdisjoint(sources)
        if node.op == "output":
            return not is_random
        is_operation = node.op == "call_function" and node.target is not operator.getitem
        is_view = node.target is operator.getitem or (is_operation and node.target.is_view)
        memory[node] = sources[0] if is_view else node
        changed = [memory[each] for each in written_by(node.target, node.args, node.kwargs)] if is_operation else []
        if any(each.op == "placeholder" for each in changed):
            return False
        if is_random or (is_operation and torch.Tag.nondeterministic_seeded in node.target.tags):
            random.update([node, *changed])
    return True


def _nodes_in(graph: fx.Graph, memory: dict[fx.Node, fx.Node]) -> Iterator[Any]:
    """A loop's come twice, since a turn reads what the one before has written. Its inputs are entered in ``memory``."""
    for node in graph.nodes:
        if isinstance(node.target, Repeated):
            inner = [*node.target.graph.nodes][:-1]
            memory |= {own: memory[given] for own, given in zip(inner, node.all_input_nodes, strict=False)}
            yield from 2 * inner[len(node.args) :]
        else:
            yield node
