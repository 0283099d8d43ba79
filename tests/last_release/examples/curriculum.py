"""A curriculum: shorten CartPole's track each time the recent return is above 100."""

import alf_lite


class Curriculum(alf_lite.Callback):
    def on_metrics(self, trainer: alf_lite.RLTrainer, metrics: dict) -> None:
        if (metrics["return"] or 0) > 100:
            trainer.env.set_attr("x_threshold", 0.9 * trainer.env.get_attr("x_threshold")[0])
            print("The track now ends at", trainer.env.get_attr("x_threshold")[0])


alf_lite.train("ppo", "CartPole-v1", seed=0, num_env_steps=50_000, callbacks=[Curriculum()])
