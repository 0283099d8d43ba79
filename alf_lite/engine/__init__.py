"""The engine: one loop over a supplier of unrolls, a source of batches and a learner."""
