"""Damaged or hostile specs and stored confs are read, or refused in one line."""

import ast
import collections
import contextlib
import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from alf_lite import BoundedTensorSpec, Conf, TensorSpec, UserError
from alf_lite.config import reading
from alf_lite.environments import MirrorMap
from alf_lite.storage.migrations import stored_conf
from alf_lite.storage.stored_specs import StoredSpecs
from tests.building import ROOT

Pair = collections.namedtuple("Pair", "left right")
SPACE = spaces.Dict(
    b=spaces.Box(np.float32([0, -np.inf]), np.float32([1, 2])),
    a=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 5])]),
    c=spaces.OneOf([spaces.Text(5, charset="ab"), spaces.Box(0, 255, (4, 4), np.uint8)]),
)
SPECS = StoredSpecs(
    2,
    {"x": Pair(TensorSpec((2,)), BoundedTensorSpec((2,), "int64", 0, [1, 2])), 3: [TensorSpec((), "bool")]},
    BoundedTensorSpec((1,), minimum=-1),
    TensorSpec(()),
    MirrorMap(range(2), [1, -1], [0]),
    (SPACE, spaces.Discrete(2)),
)
ODD = [None, True, -1, 0, 10**6, 10**30, 1e300, "", "x\ny", "object", "U99999999", b"x", [], {}, [[1], 2], (10**5,) * 3]
ODD += [{"@": 3}, {"@": "numpy:full", "args": [(2**20, 2**20), 0, "uint8"]}, {"@": "builtins:range", "args": [10**12]}]
ODD += [{"@": "builtins:set", "args": [{"@": "builtins:range", "args": [10**8]}]}, {"@": "numpy:array", "args": 1}]


@contextlib.contextmanager
def refused_in_one_line():
    try:
        yield
    except UserError as error:
        assert "\n" not in str(error)


def damaged(text, rng):
    start = rng.randrange(len(text))
    piece = rng.choice(["", *"([{'\"\\@%,:=-#\n\t\0é9", "9" * 5000, "(" * 300, text[rng.randrange(len(text)) :][:40]])
    return text[:start] + piece + text[start + rng.choice([0, 1, 30, len(text)]) :]


def with_an_odd_part(literal, rng):
    if not (isinstance(literal, dict | list | tuple) and literal) or rng.random() < 0.12:
        return rng.choice(ODD)
    key = rng.choice(list(literal) if isinstance(literal, dict) else range(len(literal)))
    copy = dict(literal) if isinstance(literal, dict) else list(literal)
    copy[key] = with_an_odd_part(literal[key], rng)
    return type(literal)(copy)


def test_specs_read_back_equal_and_a_named_tuple_needs_no_import():
    assert StoredSpecs.parse(SPECS.text(), "here") == SPECS
    read = StoredSpecs.parse(SPECS.text().replace(Pair.__module__, "not_imported"), "here")
    assert read.observation["x"]._asdict() == SPECS.observation["x"]._asdict()


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_specs():
    rng, text = random.Random(0), SPECS.text()
    literal = ast.literal_eval(text)
    texts = [damaged(text, rng) for _ in range(200)] + [
        reading.written(with_an_odd_part(literal, rng)) for _ in range(600)
    ]
    tracemalloc.start()
    try:
        for each in texts:
            with refused_in_one_line():
                if read := StoredSpecs.parse(each, "here"):
                    assert isinstance(read.reward, TensorSpec)
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()
    assert StoredSpecs.parse("[" + "0," * 10**6 + "]", "here") is None


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_stored_confs():
    rng, text = random.Random(0), (ROOT / "pretrained/ppo_humanoid/config.gin").read_text()
    text = f"# import path: '/a'\n# signature: 0\nimport alf_lite\nM = (1, 2)\n{text}Adam.betas = %M\n"
    keys = [*re.findall(r"^(\S+) = ", text, re.MULTILINE), "create_environment.env_kwargs"]
    texts = [damaged(text, rng) for _ in range(200)]
    texts += [f"{text}{rng.choice(keys)} = {rng.choice(ODD)!r}" for _ in range(100)]
    for each in texts:
        Path("config.gin").write_text(each)
        with refused_in_one_line(), (conf := stored_conf("config.gin")).applied():
            Path("again.gin").write_text(conf.text())
            assert Conf("again.gin").changes_from(conf) == []


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"M{index} = [%M{index + 1}, %M{index + 1}]\n" for index in range(25)) + "M25 = 0",
        "include 'twice-0.gin'",
        "X = " + "[" * 10_000 + "]" * 10_000,
        "X = " + "'a' " * 20_000,
        "#" * 1_000_001,
    ],
    ids=["macros", "includes", "depth", "pieces", "size"],
)
def test_a_conf_that_would_explode_is_refused(text):
    for index in range(40):
        Path(f"twice-{index}.gin").write_text(f"include 'twice-{index + 1}.gin'\n" * 2 * (index < 39))
    Path("config.gin").write_text(text)
    with pytest.raises(UserError, match=r"too many|too deeply|larger than"), stored_conf("config.gin").applied():
        pass
