"""``StoredSpecs``: an environment's specs as text, in a run folder or an episode file."""

import ast
import os
import textwrap
from pathlib import Path

from gymnasium import Space

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.specs import TensorSpec
from alf_lite.environments.specs_only import SpecsOnly
from alf_lite.settings import data_values, reading, values
from alf_lite.storage.run_folder import SPECS_FILE, write_atomically

# Parsing takes a few hundred bytes for each character.
_MOST_CHARACTERS = 2_000_000


class StoredSpecs(SpecsOnly):
    @classmethod
    def read(cls, root_dir: str | os.PathLike[str]) -> "StoredSpecs | None":
        """``None`` for a run that stored none, or none that ``parse`` can use."""
        if not (path := Path(root_dir, SPECS_FILE)).is_file():
            return None
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return cls.parse(file.read(_MOST_CHARACTERS + 1), str(path))

    @classmethod
    def parse(cls, text: str, place: str) -> "StoredSpecs | None":
        """The text is data, whoever wrote it. ``None`` if it is too long, or if a part could not be recorded."""
        if len(text) > _MOST_CHARACTERS:
            return None
        try:
            literal = ast.literal_eval(text)
            if None in values.names_in(literal):
                return None
            specs = cls(**data_values.decode(literal))
            specs._check()
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
            reason = textwrap.shorten(str(error), 200)
            raise UserError(f"{place} is refused: {reason}. Without it, the specs come from the environment.") from None
        return specs

    def _check(self) -> None:
        leaves = [*nest.flatten((self.observation, self.action)), self.reward]
        if not (all(isinstance(leaf, TensorSpec) for leaf in leaves) and type(self.batch_size) is int):
            raise ValueError("it must hold a batch size, and specs of the observation, the action and the reward")
        if self.gym_spaces is not None and [isinstance(each, Space) for each in self.gym_spaces] != [True, True]:
            raise ValueError("gym_spaces must be two spaces")

    def text(self) -> str:
        lines = "".join(f"  {name!r}: {reading.written(values.encode(part))},\n" for name, part in vars(self).items())
        return f"{{\n{lines}}}\n"

    def write(self, root_dir: str | os.PathLike[str]) -> None:
        write_atomically(Path(root_dir, SPECS_FILE), self.text())
