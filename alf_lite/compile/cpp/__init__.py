"""The compiler for a CPU: ``lowering`` a trace to loops, their ``fusion``, their ``source``, and the ``program``."""
