"""Play a self-play run against random moves or, at tic-tac-toe, against a perfect player. Each side starts in turn."""

import argparse
import collections
import functools
import pkgutil
import random
from collections.abc import Callable
from typing import Any

import alf_lite

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def random_move(observation: Any) -> int:
    return random.choice(observation["action_mask"].nonzero()[0].tolist())


def perfect_move(observation: Any) -> int:
    """Any of the moves that are best at tic-tac-toe."""
    own, theirs = (frozenset(plane.nonzero()[0].tolist()) for plane in observation["observation"].reshape(9, 2).T)
    values = _move_values(own, theirs)
    return random.choice([move for move in values if values[move] == max(values.values())])


@functools.cache
def _move_values(own: frozenset[int], theirs: frozenset[int]) -> dict[int, int]:
    def value(after: frozenset[int]) -> int:
        return 1 if any(map(after.issuperset, _LINES)) else -max(_move_values(theirs, after).values(), default=0)

    return {move: value(own | {move}) for move in range(9) if move not in own | theirs}


def results(game: Any, player: Callable[[Any], Any], opponent: Callable[[Any], Any], count: int) -> dict[str, int]:
    outcomes = collections.Counter({"won": 0, "drawn": 0, "lost": 0})
    for number in range(count):
        game.reset()
        getattr(player, "reset", bool)()
        own, total = game.possible_agents[number % 2], 0
        while not any((*game.terminations.values(), *game.truncations.values())):
            mover = game.agent_selection
            game.step((player if mover == own else opponent)(game.observe(mover)))
            total += game.rewards[own]
        outcomes["won" if total > 0 else "lost" if total < 0 else "drawn"] += 1
    return dict(outcomes)


def main() -> None:
    opponents = {"random": random_move, "perfect": perfect_move}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root_dir")
    parser.add_argument("--against", nargs="+", choices=opponents, default=["random"])
    parser.add_argument("--games", type=int, default=200)
    flags = parser.parse_args()
    random.seed(0)
    game = pkgutil.resolve_name(alf_lite.Conf(f"{flags.root_dir}/config.gin").get("create_environment.env_name"))()
    for name in flags.against:
        print(f"against {name} play:", results(game, alf_lite.load(flags.root_dir), opponents[name], flags.games))


if __name__ == "__main__":
    main()
