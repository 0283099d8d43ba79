"""Early stopping: end the run once an evaluation returns 475, and keep the best checkpoint."""

import alf_lite


class StopWhenSolved(alf_lite.Callback):
    def on_metrics(self, trainer: alf_lite.RLTrainer, metrics: dict) -> None:
        if metrics.get("eval_return", 0) >= 475:
            trainer.stop()


alf_lite.train("ppo", "CartPole-v1", seed=0, evaluate=True, keep_best=True, callbacks=[StopWhenSolved()])
