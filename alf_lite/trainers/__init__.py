"""Training a run to its budget: evaluation, the run folder and checkpoints."""
