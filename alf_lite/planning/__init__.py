"""The parts of a learned model, and searches over one."""
