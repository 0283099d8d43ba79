"""The engine: one unroll loop, the sources of batches, and the learner's step."""
