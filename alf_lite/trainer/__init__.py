"""``RLTrainer``, which builds a run and trains it to its budget."""
