"""The settings of a run: ``TrainerConfig``, and the gin files that fill it and every other configurable."""
