"""The training loop: a rollout collects an unroll, a source cuts batches from it, and a learner trains on those."""
