"""PettingZoo's conventions: masks and numbers in infos, agents that stay when they are done, and any ids."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from alf_lite import UserError
from alf_lite.algorithms.multi_agent.agent_groups import AgentGroup, Mappings
from alf_lite.environments import create_environment
from tests.building import metrics_of, quickly
from tests.environments.test_adapter import steps_of
from tests.games import Scripted


class Table:
    """Agent ``i`` sees and earns ``i``, and is done after ``lives[i]`` steps. It has no metadata, and no ``close``.

    With ``masks_from``, the infos allow only one action from that step on.
    """

    def __init__(self, ids=("a", "b"), lives=(3, 3), stays=False, masks_from=None, listed=list, flag=True):
        self.places, self.possible_agents = {agent: place for place, agent in enumerate(ids)}, listed(ids)
        self.lives, self.stays, self.masks_from, self.flag = lives, stays, masks_from, flag

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.time = [*self.possible_agents], 0
        return self._seen(self.agents)

    def step(self, actions):
        assert (
            actions.keys() == {agent for agent, place in self.places.items() if self.time < self.lives[place]} != set()
        )
        if self.masks_from == 0:
            assert all(action == (self.time + self.places[agent]) % 3 for agent, action in actions.items())
        self.time += 1
        done = {agent: self.time == self.lives[self.places[agent]] and self.flag for agent in actions}
        self.agents = [agent for agent in self.agents if self.stays or not done[agent]]
        seen, infos = self._seen(actions)
        return seen, {agent: self.places[agent] for agent in actions}, done, dict.fromkeys(actions, False), infos

    def _seen(self, agents):
        infos = {agent: {"score": 10 * self.places[agent] + self.time} for agent in agents}
        for agent in agents if self.masks_from is not None and self.time >= self.masks_from else ():
            infos[agent]["action_mask"] = np.eye(3, dtype=np.int8)[(self.time + self.places[agent]) % 3]
        return {agent: np.float32([self.places[agent], self.time]) for agent in agents}, infos


class MaskedTurns(Scripted):
    def __init__(self):
        super().__init__((0, 1, 0, 1), (1, -1), actions=[spaces.Discrete(3)] * 2)

    def observe(self, agent):
        self.infos[agent] = {"action_mask": [action == self.moves % 3 for action in range(3)], "moves": self.moves}
        return super().observe(agent)

    def paid(self, player, action):
        assert action == (self.moves - 1) % 3
        return 0


def trained(conf, game, keys=(), root_dir="run", **kwargs):
    given = {"env_kwargs": kwargs, "info_keys": keys, "num_parallel_environments": 2}
    params = {f"create_environment.{name}": value for name, value in given.items()}
    return quickly(conf, game, root_dir=root_dir, params=params, compile=False)


def test_masks_in_the_infos_are_obeyed_and_the_agents_numbers_are_logged():
    policy = trained("multi_agent", Table, ["score", "b/score"], masks_from=0, lives=(2, 3))
    assert (metrics_of()[-1]["score"], metrics_of()[-1]["b/score"]) == ((2 + 13) / 2, 13)
    assert policy({"a": {"observation": np.zeros(2), "action_mask": [0, 0, 1]}}) == {"a": 2}


def test_one_policy_for_a_whole_game_with_masks_is_refused():
    with pytest.raises(UserError, match="Use the conf 'multi_agent'"):
        trained("ppo", Table, masks_from=0)


def test_that_holds_for_a_game_of_turns():
    trained("self_play", MaskedTurns, ["moves"])
    assert metrics_of()[-1]["moves"] == 4


def test_an_older_run_keeps_its_observation_and_a_mask_that_comes_late_is_refused():
    older = create_environment(Table(masks_from=0), model_version=2)
    assert older.observation_spec()["a"]["observation"].shape == (2,)
    with pytest.raises(UserError, match="none at the reset"):
        steps_of(create_environment(Table(masks_from=1)), 1)


@pytest.mark.parametrize("lives", [(3, 3), (1, 3)])
def test_the_episode_ends_when_all_agents_are_done_though_they_stay_listed(lives):
    stays, leaves = (steps_of(create_environment(Table(lives=lives, stays=each)), 5) for each in (True, False))
    assert stays.step_type[:, 0].tolist() == [0, 1, 1, 2, 0, 1] and stays.discount[3] == 0
    assert_close(stays, leaves)


def test_a_game_of_turns_ends_though_its_players_stay_listed():
    class Staying(Scripted):
        def _was_dead_step(self, action):
            pass

    assert steps_of(create_environment(Staying), 6).step_type[:, 0].tolist() == [0, 1, 1, 1, 1, 2, 0]


@pytest.mark.parametrize(
    ("game", "message"), [(Table(flag=np.nan), "NaN as terminated"), (Table(ids=(1, "1")), "differ as text")]
)
def test_a_game_that_cannot_be_read_is_refused(game, message):
    with pytest.raises(UserError, match=message):
        steps_of(create_environment(game), 3)


IDS = [("a2", "a10", "b"), (2, 10, 0), ((0, 1), (0, 0), (1, 0)), ("views", 1.5, np.int64(3))]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(IDS).flatmap(st.permutations), st.permutations(range(3)))
def test_each_agent_gets_its_own_steps_whatever_the_ids_and_their_order(ids, order):
    def by_place(game):
        env = create_environment(game, 2)
        return AgentGroup(env, [str(agent) for agent in game.places]).view(steps_of(env, 6))

    other = Table(ids, (1, 2, 3), listed=lambda ids: [ids[place] for place in order])
    assert_close(by_place(other), by_place(Table(("a", "b", "c"), (1, 2, 3))), rtol=0, atol=0)


@pytest.mark.slow
def test_the_trained_weights_do_not_depend_on_the_type_or_the_listed_order_of_ids():
    games = [{"ids": ("a", "b")}, {"ids": (0, 1), "listed": lambda ids: ids[::-1]}, {"ids": ((0, "x"), (1, "x"))}]
    first, *others = (
        torch.cat(
            [each.flatten() for each in trained("multi_agent", Table, (), f"run{i}", **game).algorithm.parameters()]
        )
        for i, game in enumerate(games)
    )
    assert all(first.equal(each) for each in others)


def test_any_id_works_as_a_pattern():
    mappings = Mappings(["0", "(1, 2)", "a[0]"], {0: "x", (1, 2): "y", "a[0]": "z"}, None)
    assert mappings.members == {"x": ["0"], "y": ["(1, 2)"], "z": ["a[0]"]}


def test_one_policy_for_a_whole_game_takes_dicts_by_agent():
    from mpe2 import simple_spread_v4

    policy, game = trained("ppo", "mpe2.simple_spread_v4:parallel_env"), simple_spread_v4.parallel_env()
    actions = policy(game.reset(seed=0)[0])
    assert [*actions] == game.agents and all(actions[agent] in game.action_space(agent) for agent in actions)
