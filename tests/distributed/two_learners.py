"""What each of the two processes in test_learners.py runs."""

import torch
from torch.testing import assert_close

from alf_lite import algorithms, optimizers
from alf_lite.bin import train
from alf_lite.ops import tensors
from alf_lite.system.learners import LearnerGroup
from alf_lite.transformers import ObservationNormalizer, RewardNormalizer
from tests.building import REPLAY, OffPolicySpy, build, collected, trainer_for, world

CASES = {
    algorithms.PPOAlgorithm: {"kl_target": 1e-4, "adaptive_lr": True},
    algorithms.ImpalaAlgorithm: {"normalize_advantages": True, "target_entropy_share": 1.0},
    algorithms.TrpoAlgorithm: {"cg_iterations": 2, "value_steps": 2},
    algorithms.Agent: {"rl_algorithm_cls": algorithms.PPOAlgorithm, "intrinsic_reward_module": algorithms.RNDAlgorithm},
}
# The halves differ in their observations, their rewards and their numbers of valid time steps.
ENVIRONMENTS = [{"length": 1 + index, "step": 0.3 * index, "rewards": (index, -1.0)} for index in range(4)]


def compare(kind, arguments, rank):
    def made(data_parallel):
        torch.manual_seed(0)
        optimizer = optimizers.Adam(1e-3, eps=1e-4, gradient_clipping=0.5)
        return build(
            lambda **given: kind(optimizer=optimizer, **arguments, **given),
            world("Counter", 4, ENVIRONMENTS),
            data_transformer_ctor=[ObservationNormalizer, RewardNormalizer],
            data_parallel=data_parallel,
        )

    whole, half = made(False), made(True)
    start = {name: value.clone() for name, value in whole.state_dict().items()}
    for _ in range(3):
        unroll = collected(whole, 8, with_graph=False, bootstrap=True)
        raw, experience = tensors.split(unroll[:2], 2, 1)[rank]
        for algorithm, batch in ((whole, unroll), (half, unroll._replace(raw=raw, experience=experience))):
            with algorithm._run.active():
                algorithm.train_on(batch)
    assert all(
        (value - start[name]).abs().max() > 1e-4 for name, value in whole.named_parameters() if value.requires_grad
    )
    assert_close(half.state_dict(), whole.state_dict(), atol=1e-5, rtol=0)


def resume_replay(rank):
    """Each learner's environment counts in steps of its own size."""

    def trainer(iterations):
        config = {"data_parallel": True, "num_iterations": iterations, "num_checkpoints": 1, **REPLAY}
        return trainer_for(lambda: world("Counter", 1, {"step": 10.0**rank}), OffPolicySpy, "replayed", **config)

    def replay_of(trainer):
        return trainer.algorithm.checkpoint_parts("replay")["buffer"].state_dict()

    (first := trainer(3)).train(False)
    with (resumed := trainer(4)).started():
        assert_close(replay_of(resumed), replay_of(first), rtol=0, atol=0)
        resumed.train_iter()
    assert {each[0] for each in resumed.algorithm.transitions()} == {0, 10**rank, 2 * 10**rank}


if __name__ == "__main__":
    for kind, arguments in CASES.items():
        compare(kind, arguments, LearnerGroup(data_parallel=True).rank)
    resume_replay(LearnerGroup(data_parallel=True).rank)
    flags = ["--conf=dqn", "--env=tests.worlds:Bandit", "--conf_param=TrainerConfig.initial_collect_steps=100"]
    assert train.main([*flags, "--conf_param=TrainerConfig.num_env_steps=400"]) == 0
    (folder,) = train.command.RUNS.iterdir()
    assert train.main([f"--root_dir={folder}", "--conf_param=TrainerConfig.num_env_steps=800"]) == 0
