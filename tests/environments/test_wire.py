"""Each message of the wire format is read rightly, or refused in one line and in bounded memory."""

import contextlib
import copy
import functools
import io
import pickle
import random
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from alf_lite import UserError, nest
from alf_lite.environments import MirrorMap, RemoteOptions
from alf_lite.environments.remote import client as client_module
from alf_lite.environments.remote import wire
from alf_lite.environments.spaces import leaves_of
from alf_lite.environments.vector.shards import Description
from tests.environments.test_remote import client, serve  # noqa: F401

OPTIONS = RemoteOptions(max_message_bytes=100_000)
SPACE = spaces.Dict(
    a=spaces.Box(np.float32([-np.inf, 0]), 2), b=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (2, 1), np.uint8)])
)
GOOD = wire.encode_description(Description(SPACE, SPACE, (2,), ("x", "y"), MirrorMap([1, 0], [1, -1], [0]), 30))
LARGE = {"shape": [20_000], "low": np.zeros((), np.float32), "high": np.ones((), np.float32)}
ARRAYS = [np.array(np.nan, np.float32), np.array(300), np.zeros(2, np.float32), np.zeros((0, 3), np.uint8), np.ones(())]
seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)

odd = st.sampled_from(
    [None, True, -1, 0, 3, 256, 1.5, 2**31, 10**30, 1e300, np.nan, np.inf, "", "a\nb", LARGE, *ARRAYS]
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


def sealed(content):
    """With the right checksum, so that the damage reaches the parsers."""
    return content + zlib.crc32(content).to_bytes(4, "little")


def with_json(text, **arrays):
    return sealed(safetensors.numpy.save({"json": np.frombuffer(text, np.uint8), **arrays}))


def test_messages_carry_plain_values_and_arrays_and_nothing_else():
    twice, strided = torch.arange(3), np.arange(12).reshape(3, 4).T[::2]
    value = {
        "a": (twice, twice),
        "b": np.ones((), bool),
        "c": np.float32(0.5),
        "d": strided,
        "e": np.arange(2, dtype=">i4"),
    }
    got = wire.decode(message := wire.encode(value))
    assert got["a"][1].equal(twice) and (got["b"].dtype, got["b"].shape) == (bool, ()) and got["c"] == 0.5
    assert got["d"].tolist() == strided.tolist() and got["d"].flags.writeable and got["e"].tolist() == [0, 1]
    assert len(safetensors.numpy.load(message[:-4])) == 5
    for other, name in ((functools.partial(print), "partial"), (np.array([None]), "ndarray")):
        with pytest.raises(UserError, match=f"a {name} cannot pass"):
            wire.encode([other])


class MakesAFolder:
    def __reduce__(self):
        return Path.mkdir, (Path("made"),)


def test_a_message_that_is_pickled_inflated_or_damaged_is_refused_in_one_line():
    np.savez(archive := io.BytesIO(), a=np.array([MakesAFolder()]))
    header = b'{"json":{"dtype":"U8","shape":[9000000000],"data_offsets":[0,9000000000]}}'
    contents = pickle.dumps(MakesAFolder()), archive.getvalue(), len(header).to_bytes(8, "little") + header, b""
    for message in (*contents, *map(sealed, contents), with_json(b"[" * 90_000), with_json(b"9" * 90_000)):
        with pytest.raises(UserError, match=r"^a message cannot be read .*$"):
            wire.decode(message)
        assert read_or_refused(wire.decode, message) is None
    assert not Path("made").exists()
    whole, rng = wire.encode([1, np.arange(3)]), random.Random(0)
    for _ in range(300):
        (damaged := bytearray(whole))[rng.randrange(len(whole))] = rng.randrange(256)
        with contextlib.suppress(UserError):
            number, array = wire.decode(bytes(damaged))
            assert (number, array.tolist()) == (1, [0, 1, 2])


def test_an_array_that_is_named_many_times_is_held_once():
    text = b"[" + b",".join([b'{"@array":"a"}', b'{"@tensor":"a"}'] * 1000) + b"]"
    assert len(read_or_refused(wire.decode, with_json(text, a=np.zeros(50_000, np.uint8)))) == 2000


def assert_says_the_same(description, message):
    """What was read can be used, and holds the message's own numbers."""
    fields = wire.decode(message)
    size = sum(leaf.low.nbytes for leaf in nest.flatten(description.leaves())) + 4 * np.prod(description.reward_shape)
    assert size < 3 * OPTIONS.max_message_bytes
    assert (list(description.reward_shape), list(description.info_keys)) == (
        fields["reward_shape"],
        fields["info_keys"],
    )
    for name, space in (("observation", description.observation_space), ("action", description.action_space)):
        for leaf in nest.flatten(leaves_of(space, name)):
            node = fields[name]
            for key in leaf.keys:
                node = node["dict" if isinstance(key, str) else "tuple"][key]
            assert (list(leaf.shape), leaf.dtype) == (node["shape"], node["low"].dtype)
            assert (leaf.low == node["low"]).all() and (leaf.high == node["high"]).all()


def test_a_whole_description_is_read():
    assert_says_the_same(wire.decode_description(GOOD, OPTIONS), GOOD)


@seeded
@given(st.sampled_from(places_in(wire.decode(GOOD))), values)
@example(("observation",), {"tuple": [LARGE] * 1000})
@example(("observation",), {"dict": {"k" * 50_000: {"tuple": [{**LARGE, "shape": []}] * 1000}}})
@example(("action",), {**LARGE, "shape": ["text", 10**9]})
@example(("action",), {**LARGE, "shape": [0, 2**62]})
@example(("action",), {**LARGE, "low": ["x" * 50_000, *[0] * 10_000]})
@example(("action",), {**LARGE, "low": np.array(0), "high": np.array(1.5, np.float32)})
@example(("action",), {**LARGE, "low": np.array(0, np.uint8), "high": np.array(256)})
@example(("reward_shape",), [10**9])
@example(("info_keys",), "xy")
def test_a_description_with_any_value_in_any_place(path, value):
    node = fields = wire.decode(GOOD)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = copy.deepcopy(value)
    message = wire.encode(fields)
    if description := read_or_refused(wire.decode_description, message, OPTIONS):
        assert_says_the_same(description, message)


@seeded
@given(st.integers(0, len(GOOD)), st.integers(0, 3) | st.integers(0, len(GOOD)), st.binary(max_size=3))
def test_damaged_bytes_in_a_description_or_a_seed(start, length, new):
    message = sealed(GOOD[:-4][:start] + new + GOOD[start + length : -4])
    if description := read_or_refused(wire.decode_description, message, OPTIONS):
        assert_says_the_same(description, message)
    assert read_or_refused(wire.decode_seed, message) is None


@pytest.mark.parametrize("seed", [1.5, "3", True, -1, 2**32, [1]])
def test_a_seed_is_a_whole_number(seed):
    with pytest.raises(UserError, match="whole number"):
        wire.decode_seed(wire.encode(seed))


@seeded
@given(st.lists(st.integers(0, 3), max_size=4), st.sampled_from([np.uint8, np.int64]))
@example([2, 1, 3], np.uint8)
def test_a_frame_of_any_size(shape, dtype):
    frame = read_or_refused(wire.decode_frame, wire.encode(np.ones(shape, dtype)))
    fits = len(shape) == 3 and min(shape) > 0 and shape[2] == 3 and dtype is np.uint8
    assert (list(frame.shape), frame.min()) == (shape, 1) if fits else frame is None


def test_a_client_takes_a_step_only_if_it_can_follow_the_last(serve, monkeypatch):  # noqa: F811
    env, replies = client(serve("Bandit").address), []
    receive = client_module._Server.receive
    monkeypatch.setattr(client_module._Server, "receive", lambda self: [receive(self), *replies][-1])

    @settings(seeded, max_examples=60)
    @given(st.integers(-1, 3), st.sampled_from([0, 1, -1, np.nan]), st.integers(-1, 3), st.sampled_from([4, 4, 3]))
    @example(2, 0, 1, 4)
    def check(kind, discount, seen, size):
        replies.clear()
        env.reset()
        replies.append(
            wire.encode([*map(np.asarray, (np.int32(kind), np.float32(7), np.float32(discount), seen))][:size])
        )
        if kind in (1, 2) and discount in (0, 1) and 0 <= seen < 3 and size == 4:
            step = env.step(torch.zeros(1, dtype=torch.int64))
            assert [each.item() for each in step[:4]] == [kind, 7, discount, seen]
        else:
            with pytest.raises(UserError, match=r"^the environment server at [^\n]*$"):
                env.step(torch.zeros(1, dtype=torch.int64))

    check()


def test_a_server_refuses_a_bad_request_and_goes_on(serve):  # noqa: F811
    connection = client_module._Server(serve("Aim").address, RemoteOptions())
    connection.insist("Reset", wire.encode(1))
    actions = [np.float32([np.nan])], [], [np.zeros(2, np.float32)], [np.zeros(1)], [1.0], None
    bad = [*(("Step", wire.encode(each)) for each in actions), ("Step", b""), ("Reset", with_json(b"[" * 90_000))]
    for method, request in bad:
        with pytest.raises(UserError, match=r"refused a call: [^\n]*$"):
            connection.insist(method, request)
    assert wire.decode(connection.insist("Step", wire.encode([np.float32([12])])))[1] == -5
    connection.channel.close()


def test_keys_that_would_sort_otherwise_as_text_are_refused():
    space = spaces.Dict({2: spaces.Discrete(2), 10: spaces.Discrete(3)})
    with pytest.raises(UserError, match="strings as its keys"):
        wire.encode_description(Description(space, space, (), (), None, None))
