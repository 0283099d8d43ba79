import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from torch.testing import assert_close

import alf_lite
from alf_lite import UserError, nest
from alf_lite.environments import create_environment
from alf_lite.environments.spaces import blank_of, leaves_of
from alf_lite.errors import TooLongError
from alf_lite.padding import padded
from alf_lite.storage.stored_specs import StoredSpecs
from examples.scheduling import Scheduling, weighted_shortest_job
from tests.building import quickly
from tests.listing import Errands, Shown, Words, errands

BIT, PAIR = spaces.Discrete(2), spaces.Box(1, 9, (2,))
MIXED = spaces.Dict(a=spaces.Discrete(3, start=-5), b=spaces.Tuple([PAIR, spaces.Text(2, charset="xy")]))
MIXED_ITEMS = {"a": [-4, -5, -3], "b": ([[1, 2], [3, 4], [0, 0]], [[120, 0], [120, 121], [0, 0]])}
SMALL = {"create_environment.num_parallel_environments": 2, "EncodingNetwork.fc_layer_params": (4,)}


def first_of(space, observation, **lengths):
    lengths = {f"observation.{key}".removesuffix(".whole"): value for key, value in lengths.items()}
    env = create_environment(Shown(space, [observation]), padded_lengths=lengths)
    return nest.map_structure(lambda leaf: leaf[0].tolist(), env.reset().observation)


@pytest.mark.parametrize(
    ("space", "given", "items"),
    [
        (spaces.Sequence(PAIR), ([1, 2], [3, 4]), [[1, 2], [3, 4], [0, 0]]),
        (spaces.Sequence(PAIR, stack=True), np.array([[1, 2], [3, 4]]), [[1, 2], [3, 4], [0, 0]]),
        (spaces.Sequence(spaces.Discrete(3, start=4)), (6, 5), [6, 5, 4]),
        (spaces.Sequence(MIXED), ({"a": -4, "b": ([1, 2], "x")}, {"a": -5, "b": ([3, 4], "xy")}), MIXED_ITEMS),
        (spaces.Sequence(MIXED, stack=True), {"a": [-4, -5], "b": ([[1, 2], [3, 4]], ("x", "xy"))}, MIXED_ITEMS),
        (spaces.Sequence(spaces.OneOf([BIT, BIT])), ((1, 1), (0, 1)), ([1, 0, 0], ([0, 1, 0], [1, 0, 0]))),
    ],
)
def test_a_sequence_is_its_padded_items_and_their_flags_alone_or_in_a_batch(space, given, items):
    assert first_of(space, given, whole=3) == {"items": items, "present": [1, 1, 0]}
    assert first_of(space, blank_of(space), whole=3)["present"] == [0, 0, 0]
    for leaf in nest.flatten(leaves_of(space, "observation")):
        for batch in ((given,), (given, blank_of(space)), (blank_of(space),) * 2):
            assert leaf.read(batch).tolist() == [leaf.read(each).tolist() for each in batch]


def test_a_graph_is_a_list_of_nodes_and_one_of_edges():
    graph = GraphInstance(np.array([[1, 2], [3, 4]]), np.array([1]), np.array([[1, 0]]))
    nodes = {"items": [[1, 2], [3, 4], [0, 0]], "present": [1, 1, 0]}
    edges = {"items": {"features": [1, 0], "links": [[1, 0], [0, 0]]}, "present": [1, 0]}
    assert first_of(spaces.Graph(PAIR, BIT), graph, nodes=3, edges=2) == {"nodes": nodes, "edges": edges}
    del edges["items"]["features"]
    assert first_of(spaces.Graph(PAIR, None), graph._replace(edges=None), edges=2)["edges"] == edges
    assert not any(first_of(spaces.Graph(PAIR, BIT), GraphInstance(graph.nodes, None, None))["edges"]["present"])


def test_any_space_of_strings_is_text():
    assert first_of(Words(), "hé€", whole=4) == [104, 233, 8364, 0]
    leaves = leaves_of(spaces.Tuple([Words(), spaces.Sequence(MIXED)]), "observation")
    assert [leaf.is_text for leaf in nest.flatten(leaves)] == [True, False, False, True, False]


@pytest.mark.parametrize(
    ("space", "given", "message"),
    [
        (spaces.Sequence(PAIR), ([1, 2, 3],), r"observation.items must be numbers of shape \(2,\)"),
        (spaces.Sequence(BIT), (0, 2), "observation.items with the value 2"),
        (spaces.Sequence(BIT), (0.5,), "observation.items with the value 0.5"),
        (spaces.Sequence(BIT), 1, "observation does not fit its space"),
        (spaces.Sequence(MIXED), ({"a": -4},), "it lacks 'b'"),
        (spaces.Sequence(spaces.Tuple([BIT, BIT]), stack=True), ([0], [0, 1]), r"the lengths \[1, 2\]"),
        (spaces.Graph(BIT, BIT), GraphInstance([0, 1], [1], [[0, 2]]), "edge_links name the node 2"),
        (spaces.Graph(BIT, BIT), GraphInstance([0, 1], None, [[0, 1]]), "both edges and edge_links"),
        (Words(), 0.5, "must be text"),
        (spaces.Sequence(spaces.Sequence(BIT)), (), "the parts of a Sequence must have a fixed size"),
        (spaces.OneOf([BIT, Words()]), (0, 0), "the parts of a OneOf must have a fixed size"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(space, given, message):
    with pytest.raises(UserError, match=message):
        first_of(space, given)


@pytest.mark.parametrize(
    ("lengths", "message"), [({"jobs": 4}, "Did you mean 'observation.jobs'"), ({"observation.jobs": 0}, "from 1 to")]
)
def test_a_bad_length_is_refused(lengths, message):
    with pytest.raises(UserError, match=message):
        create_environment(Errands, padded_lengths=lengths)


@pytest.mark.parametrize(
    ("grows", "workers", "lengths"),
    [("jobs", 1, {"observation.jobs": 20}), ("map", 0, {"observation.map.nodes": 32}), ("mission", 0, None)],
)
def test_nothing_is_cut_and_the_error_has_the_length_that_would_do(grows, workers, lengths):
    kwargs = {"long_from": 0, "grows": grows}
    env = create_environment(Errands, 1, workers, kwargs, padded_lengths={"observation.jobs": 5})
    with pytest.raises(TooLongError, match=r"but is padded to .*\. Set create_environment.padded_lengths") as caught:
        env.reset()
    env.close()
    assert caught.value.lengths == (lengths or {"observation.mission": 128})


def steps_of(env):
    steps = [env.reset(), *(env.step(torch.zeros(env.batch_size, dtype=torch.int64)) for _ in range(6))]
    env.close()
    return [(each.step_type, each.observation) for each in steps]


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_vector_environment_gives_the_same_steps_as_a_list(mode):
    make, lengths = functools.partial(Errands, long_from=4), {"observation.jobs": 20}
    vector = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode))
    given, own = (create_environment(each, 2, padded_lengths=lengths) for each in (vector, make))
    assert_close(steps_of(given), steps_of(own))


def test_stored_specs_keep_the_spaces_and_their_lengths():
    env = create_environment(Errands, padded_lengths={"observation.map.edges": 20})
    read = StoredSpecs.parse(StoredSpecs.of(env).text(), "here")
    assert read == StoredSpecs.of(env) and read.gym_spaces[0]["jobs"] == Errands().observation_space["jobs"]
    shapes = [leaf.shape for leaf in nest.flatten(leaves_of(read.gym_spaces[0], "observation"))]
    assert shapes == [spec.shape for spec in nest.flatten(env.observation_spec())]


def test_a_sample_of_a_padded_space_fits():
    space = padded(Errands().observation_space, {"observation.jobs": 1, "observation.map.nodes": 1})
    for _ in range(10):
        assert all(leaf.read(space.sample()).shape == leaf.shape for leaf in nest.flatten(leaves_of(space, "o")))


def test_a_loaded_policy_takes_observations_as_the_environment_gives_them():
    quickly(env=Errands, num_iterations=1, params=SMALL)
    policy, each = alf_lite.load("run"), [errands(count) for count in (0, 1, 16)]
    batch = {key: tuple(one[key] for one in each) for key in each[0]}
    assert policy(batch).tolist() == [policy(one) for one in each]


class Couriers:
    """A parallel game in which the second agent leaves after one step."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return Errands().observation_space

    def action_space(self, agent):
        return BIT

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"a": errands(1), "b": errands(2)}, {}

    def step(self, actions):
        gone = self.agents.pop()
        ended = {agent: agent == gone for agent in actions}
        return dict.fromkeys(actions, errands(3)), dict.fromkeys(actions, 1.0), ended, {}, {}


def test_the_agents_of_a_game_share_their_lengths_and_an_absent_one_has_empty_lists():
    env = create_environment(Couriers, padded_lengths={"observation.jobs": 3})
    action = dict.fromkeys("ab", torch.zeros(1, dtype=torch.int64))
    steps = env.reset(), env.step(action), env.step(action)
    flags = [[step.observation[agent]["observation"]["jobs"]["present"].tolist() for agent in "ab"] for step in steps]
    assert flags == [[[[1, 0, 0]], [[1, 1, 0]]], [[[1, 1, 1]], [[1, 1, 1]]], [[[1, 1, 1]], [[0, 0, 0]]]]
    policy = quickly("multi_agent", Couriers, num_iterations=1, params=SMALL)
    assert policy({"a": errands(2)}).keys() == {"a"}


def test_in_the_scheduling_example_both_the_choice_and_the_speed_matter():
    def mean_return(controller):
        env, total = Scheduling(), 0.0
        for seed in range(5):
            (observation, _), is_over = env.reset(seed=seed), False
            assert observation in env.observation_space
            while not is_over:
                action = controller(observation)
                assert observation["action_mask"][action["job"]]
                observation, reward, _, is_over, _ = env.step(action)
                total += reward
        return total / 5

    others = [functools.partial(weighted_shortest_job, speed=speed) for speed in (0.7, 2.8)]
    others.append(lambda observation: weighted_shortest_job(observation) | {"job": 0})
    assert max(map(mean_return, others)) < 1.15 * mean_return(weighted_shortest_job)
