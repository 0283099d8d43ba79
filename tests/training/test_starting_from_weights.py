"""With ``init_from``, the steps before the first update are the given policy's, and not random."""

import pytest

from alf_lite import Callback, Collectors
from alf_lite.training.loop import loop_of
from tests.building import quickly

NOISELESS = {"Td3Algorithm.exploration_noise": 0.0, "create_environment.num_parallel_environments": 4}


@pytest.mark.parametrize("collectors", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_td3_acts_with_them_from_its_first_step_and_still_waits_before_it_updates(collectors):
    def train(root_dir, **options):
        class Keeping(Callback):
            def on_iteration(self, trainer):
                if trainer.algorithm._run.iteration == 1:
                    algorithm, source = trainer.algorithm, loop_of(trainer.algorithm).source
                    steps = source.shards.transformed(source.shards.buffers[0].everything())
                    own = algorithm.actor(steps.observation)[0]
                    found.update(distance=(steps.action - own).abs().max(), losses=loop_of(algorithm).learner.losses())

        found, options = (
            {},
            {"initial_collect_steps": 40, "num_iterations": 4, "data_transformer_ctor": None, **options},
        )
        quickly("td3", "tests.worlds:Aim", root_dir=root_dir, params=NOISELESS, callbacks=Keeping(), **options)
        return found

    assert train("first")["distance"] > 0.3
    found = train("second", init_from="first", **{"collectors": Collectors(1)} if collectors else {})
    assert found["distance"] < 1e-5 and not found["losses"]
