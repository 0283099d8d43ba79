"""The commands. Each parses its flags before importing torch, so that ``--help`` is quick."""
