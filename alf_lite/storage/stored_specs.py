"""``StoredSpecs``: all that an algorithm and a ``Policy`` need to know of an environment, without making one."""

import ast
import dataclasses
import os
from pathlib import Path
from typing import Any

from alf_lite.checks.errors import UserError
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.settings import reading, values
from alf_lite.storage.run_folder import write_atomically

_FILE = "specs.txt"


@dataclasses.dataclass
class StoredSpecs:
    """Has an environment's specs, and cannot be stepped. ``gym_spaces`` are Gymnasium's, where it had any."""

    batch_size: int
    observation: Nest
    action: Nest
    reward: TensorSpec
    mirror_map: Any
    gym_spaces: tuple[Any, Any] | None

    @classmethod
    def of(cls, env: Any) -> "StoredSpecs":
        specs = env.observation_spec(), env.action_spec(), env.reward_spec()
        return cls(env.batch_size, *specs, getattr(env, "mirror_map", None), getattr(env, "gym_spaces", None))

    @classmethod
    def read(cls, root_dir: str | os.PathLike[str]) -> "StoredSpecs | None":
        """``None`` for a run that stored none, or whose specs are of classes that cannot be imported."""
        path = Path(root_dir, _FILE)
        return cls.parse(path.read_bytes().decode("utf-8-sig", "replace"), str(path)) if path.exists() else None

    @classmethod
    def parse(cls, text: str, place: str) -> "StoredSpecs | None":
        missing = list[values.Missing]()
        try:
            fields = values.decode(ast.literal_eval(text), _FILE, missing)
            return None if missing else cls(**fields)
        except (SyntaxError, ValueError, TypeError) as error:
            raise UserError(f"{place} is damaged ({error}). Without it, the specs come from the environment.") from None

    def text(self) -> str:
        lines = "".join(f"  {name!r}: {reading.written(values.encode(part))},\n" for name, part in vars(self).items())
        return f"{{\n{lines}}}\n"

    def write(self, root_dir: str | os.PathLike[str]) -> None:
        write_atomically(Path(root_dir, _FILE), self.text())

    def observation_spec(self) -> Nest:
        return self.observation

    def action_spec(self) -> Nest:
        return self.action

    def reward_spec(self) -> TensorSpec:
        return self.reward
