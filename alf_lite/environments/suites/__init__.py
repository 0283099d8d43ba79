"""The tasks and simulators that need an adapter of their own."""
