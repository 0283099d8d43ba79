"""Confs: gin files, read with their includes and applied for the length of a ``with`` block."""
