"""Choices: the bindings that a run makes for itself once it has seen its environment, each with its reason."""

import contextlib
import copy
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import gin

from alf_lite.config import gin_state, reading, values
from alf_lite.config.conf import Conf
from alf_lite.config.trainer_config import TrainerConfig

CHOOSER = "TrainerConfig.chooser"


class Choice(NamedTuple):
    """A binding, such as ``TrainerConfig.mini_batch_size``, and why it has that value.

    Args:
        key, value: the binding's name, and any Python value.
        reason: a sentence or two, for ``choices.gin``.
    """

    key: str
    value: Any
    reason: str


def choices_for(config: TrainerConfig, conf: Conf, env: Any) -> list[Choice]:
    """What the config's ``chooser`` makes of the environment. It leaves alone what ``conf`` binds."""
    return list(config.chooser(config, conf, env)) if config.chooser else []


def bind_choices(conf: Conf, choices: Iterable[Choice]) -> None:
    """Make them ordinary bindings, in place of the chooser. A stored run is then the same under any later rules."""
    if conf.get(CHOOSER):
        conf.bind(CHOOSER, None)
        for key, value, _ in choices:
            conf.bind(key, value)


@contextlib.contextmanager
def in_force(choices: Iterable[Choice], config: TrainerConfig) -> Iterator[None]:
    """Bind them in gin for the block. Those of ``TrainerConfig`` are set in ``config`` for good."""
    with gin_state.restored():
        for key, value, _ in [Choice(CHOOSER, None, ""), *choices] if config.chooser else ():
            if values.names_in(literal := values.encode(value)):
                gin.bind_parameter(key, values.Held(value, literal))
            else:
                gin.parse_config(f"{key} = {reading.written(literal)}")
            if key.startswith("TrainerConfig."):  # To gin, a deep copy of a reference is what it refers to.
                setattr(config, key.partition(".")[2], copy.deepcopy(gin.query_parameter(key)))
        yield


def text_of(choices: Sequence[Choice]) -> str:
    """As a conf, with each reason as a comment."""

    def entry(key: str, value: Any, reason: str) -> str:
        comment = textwrap.fill(reason, 120, initial_indent="# ", subsequent_indent="# ")
        return f"{comment}\n{key} = {reading.written(values.encode(value))}\n"

    return "".join(entry(*each) for each in choices)
