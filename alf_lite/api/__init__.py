"""The short way in from Python: ``train``, ``load`` and ``Policy``."""
