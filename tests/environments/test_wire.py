"""Each message of the wire format is read rightly, or refused in one line and in bounded memory."""

import copy
import json
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from alf_lite import UserError, nest
from alf_lite.environments import MirrorMap, RemoteOptions
from alf_lite.environments.remote import client as client_module
from alf_lite.environments.remote import wire
from alf_lite.environments.spaces import leaves_of
from alf_lite.environments.vector.shards import Description, StepArrays
from tests.environments.test_remote import client, serve  # noqa: F401

OPTIONS = RemoteOptions(max_message_bytes=100_000)
SPACE = spaces.Dict(
    a=spaces.Box(np.float32([-np.inf, 0]), 2), b=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (2, 1), np.uint8)])
)
GOOD = wire.encode_description(Description(SPACE, SPACE, (2,), ("x", "y"), MirrorMap([1, 0], [1, -1], [0]), 30))
LARGE = {"shape": [20_000], "dtype": "float32", "low": 0, "high": 1}
seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)

odd = st.sampled_from(
    [None, True, -1, 0, 3, 256, 1.5, 2**31, 10**30, 1e300, np.nan, np.inf, "", "a\nb", "int64", LARGE]
)
values = st.recursive(
    odd, lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"tuple": inner}), max_leaves=4
)


def places_in(node, path=()):
    parts = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [each for key, part in parts for each in [(*path, key), *places_in(part, (*path, key))]]


def read_or_refused(read, *arguments):
    tracemalloc.start()
    try:
        return read(*arguments)
    except UserError as error:
        assert "\n" not in str(error) and len(str(error)) < 400
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 100 * OPTIONS.max_message_bytes


def assert_says_the_same(description, message):
    """What was read can be used, and holds the message's own numbers."""
    fields = json.loads(message)
    assert StepArrays.layout(description, 1)[0].itemsize < 3 * OPTIONS.max_message_bytes
    assert (list(description.reward_shape), list(description.info_keys)) == (
        fields["reward_shape"],
        fields["info_keys"],
    )
    for name, space in (("observation", description.observation_space), ("action", description.action_space)):
        for leaf in nest.flatten(leaves_of(space, name)):
            node = fields[name]
            for key in leaf.keys:
                node = node["dict" if isinstance(key, str) else "tuple"][key]
            assert (list(leaf.shape), leaf.dtype) == (node["shape"], node["dtype"])
            assert (leaf.low == node["low"]).all() and (leaf.high == node["high"]).all()


def test_a_whole_description_is_read():
    assert_says_the_same(wire.decode_description(GOOD, OPTIONS), GOOD)


@seeded
@given(st.sampled_from(places_in(json.loads(GOOD))), values)
@example(("observation",), {"tuple": [LARGE] * 1000})
@example(("observation",), {"dict": {"k" * 50_000: {"tuple": [{**LARGE, "shape": []}] * 1000}}})
@example(("action",), {**LARGE, "shape": ["text", 10**9]})
@example(("action",), {**LARGE, "shape": [0, 2**62]})
@example(("action",), {**LARGE, "low": ["x" * 50_000, *[0] * 10_000]})
@example(("action",), {**LARGE, "dtype": "int64", "high": 1.5})
@example(("action",), {**LARGE, "dtype": "uint8", "high": 256})
@example(("reward_shape",), [10**9])
@example(("info_keys",), "xy")
def test_a_description_with_any_value_in_any_place(path, value):
    node = fields = json.loads(GOOD)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = copy.deepcopy(value)
    message = json.dumps(fields).encode()
    if description := read_or_refused(wire.decode_description, message, OPTIONS):
        assert_says_the_same(description, message)


@seeded
@given(st.integers(0, len(GOOD)), st.integers(0, len(GOOD)), st.binary(max_size=3))
@example(0, len(GOOD), b"[" * 90_000)
@example(0, len(GOOD), b"9" * 90_000)
def test_damaged_bytes_in_a_description_or_a_seed(start, length, new):
    message = GOOD[:start] + new + GOOD[start + length :]
    if description := read_or_refused(wire.decode_description, message, OPTIONS):
        assert_says_the_same(description, message)
    assert read_or_refused(wire.decode_seed, message) is None


@pytest.mark.parametrize("seed", [1.5, "3", True, -1, 2**32, [1]])
def test_a_seed_is_a_whole_number(seed):
    with pytest.raises(UserError, match="whole number"):
        wire.decode_seed(json.dumps({"seed": seed}).encode())


@seeded
@given(st.lists(st.sampled_from([-1, 0, 1, 2, 2**31 - 1]), max_size=2), st.sampled_from([0, 3, 5, 6, 12]))
def test_a_picture_of_any_size(sizes, count):
    picture = read_or_refused(wire.decode_picture, np.array(sizes, "<i4").tobytes() + bytes(range(1, count + 1)))
    fits = len(sizes) == 2 and min(sizes) > 0 and 3 * sizes[0] * sizes[1] == count
    assert (picture.shape, picture.sum()) == ((*sizes, 3), count * (count + 1) / 2) if fits else picture is None


def test_a_client_takes_a_step_only_if_it_can_follow_the_last(serve, monkeypatch):  # noqa: F811
    env, replies = client(serve("Bandit").address), []
    receive = client_module._Server.receive
    monkeypatch.setattr(client_module._Server, "receive", lambda self: [receive(self), *replies][-1])

    @settings(seeded, max_examples=60)
    @given(st.integers(-1, 3), st.sampled_from([0, 1, -1, np.nan]), st.integers(-1, 3), st.sampled_from([20, 20, 19]))
    @example(2, 0, 1, 20)
    def check(kind, discount, seen, size):
        replies.clear()
        env.reset()
        replies.append(wire.join_arrays([np.int32(kind), np.float32([7, discount]), np.int64(seen)])[:size])
        if kind in (1, 2) and discount in (0, 1) and 0 <= seen < 3 and size == 20:
            step = env.step(torch.zeros(1, dtype=torch.int64))
            assert [each.item() for each in step[:4]] == [kind, 7, discount, seen]
        else:
            with pytest.raises(UserError, match=r"^the environment server at [^\n]*$"):
                env.step(torch.zeros(1, dtype=torch.int64))

    check()


def test_a_server_refuses_a_bad_request_and_goes_on(serve):  # noqa: F811
    connection = client_module._Server(serve("Aim").address, RemoteOptions())
    connection.insist("Reset", b'{"seed": 1}')
    bad = [("Step", np.float32(np.nan).tobytes()), ("Step", b""), ("Step", bytes(5)), ("Reset", b"[" * 90_000)]
    for method, request in bad:
        with pytest.raises(UserError, match=r"refused a call: [^\n]*$"):
            connection.insist(method, request)
    assert np.frombuffer(connection.insist("Step", np.float32(12).tobytes()), np.float32)[1] == -5
    connection.channel.close()


def test_keys_that_would_sort_otherwise_as_text_are_refused():
    space = spaces.Dict({2: spaces.Discrete(2), 10: spaces.Discrete(3)})
    with pytest.raises(UserError, match="strings as its keys"):
        wire.encode_description(Description(space, space, (), (), None, None))
