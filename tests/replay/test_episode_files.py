"""Episode files as users' scripts, damage and malice leave them: each is read rightly, or refused by name."""

import contextlib
import io
import os
import random
import tracemalloc
import zipfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of
from torch.testing import assert_close

from alf_lite import AlgStep, BoundedTensorSpec, TensorSpec, UserError, nest, play
from alf_lite.data_structures import LOST_OBSERVATION
from alf_lite.environments import create_environment
from alf_lite.ops.sequences import select_rows
from alf_lite.replay import TrajectoryWriter, load_trajectories
from alf_lite.replay.episode_files import specs_in
from alf_lite.replay.trajectories import written_after
from tests.building import REPLAY, OffPolicySpy, Spy, quickly, rows_of, trained, trainer_for, world
from tests.worlds import Counter

FILE = "episode-000000.npz"
GOOD = {
    "format_version": 1,
    "observation": np.arange(4.0)[:, None],
    "action": np.array([[-2.0], [0.5], [1.0]]),
    "reward": np.array([1.0, 2.0, 3.0]),
    "terminated": False,
}
SPECS = TensorSpec((1,)), BoundedTensorSpec((1,), "float32", -2, 2)


def save(name=FILE, **changes):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "wb") as file:
        np.savez_compressed(file, **{key: value for key, value in (GOOD | changes).items() if value is not None})
    return name


def load(path=FILE):
    return load_trajectories(path, *SPECS)


def refusal(path=FILE):
    with pytest.raises(UserError) as caught:
        load(path)
    assert path in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def written(steps, **options):
    writer = TrajectoryWriter(".", **options)
    for row in range(len(steps.reward)):
        writer.add(select_rows(steps, row), AlgStep(torch.zeros(1, 1)))


def test_play_keeps_the_discounts_of_a_game_with_lives():
    class Lives(Counter):
        def reset(self, **options):
            self.steps = 0
            return np.zeros(1), {"lives": 3}

        def step(self, action):
            self.steps += 1
            return np.zeros(1), 0.0, self.steps == 6, False, {"lives": 3 - self.steps // 2}

    def make():
        return create_environment(Lives, 1, 0, lives_as_episodes=True)

    trainer = trainer_for(make, Spy, num_iterations=1, save_trajectories=True)
    trainer.train()
    play("run", env := make(), trainer.algorithm, render=False, out="played", num_episodes=1)
    for folder in ("played", "run/trajectories"):
        steps = load_trajectories(folder, env.observation_spec(), env.action_spec())
        assert steps.discount.flatten().tolist() == [1, 1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(("discounts", "version"), [([1, 1, 0], 1), ([1, 1, 1], 1), ([1, 0, 1], 2), ([1, 1, 0.5], 2)])
def test_discounts_read_back_and_only_files_that_need_it_have_the_new_version(discounts, version):
    written(rows_of([0, 1, 2]).time_step()._replace(discount=torch.tensor(discounts)[:, None].float()))
    assert load().discount.flatten().tolist() == discounts and np.load(FILE)["format_version"] == version


def test_a_lost_final_observation_is_not_trained_on():
    written(rows_of([0, 1, 2]).time_step()._replace(env_info={LOST_OBSERVATION: torch.tensor([[0.0], [0], [1]])}))
    assert load().step_type.flatten().tolist() == [0, 2] and len(np.load(FILE)["reward"]) == 2


@pytest.mark.parametrize("has_links", [True, False])
def test_a_writer_replaces_nothing_and_leaves_nothing_behind(has_links, monkeypatch):
    def no_link(*paths):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    writers = [TrajectoryWriter("out") for _ in range(2)]
    own = [Path("out", name) for name in ("episode-000000.partial", "episode-000001.npz")]
    for file in own:
        file.write_text("mine")
    for index in range(4):
        writers[index % 2].write(GOOD | {"reward": np.full(3, index)})
    with pytest.raises(ValueError, match="pickle"):
        writers[0].write({"reward": np.array([None])})
    assert [file.read_text() for file in own] == ["mine"] * 2 and len(os.listdir("out")) == 6
    own[1].unlink()
    assert load("out").reward[1::4].flatten().tolist() == [0, 1, 2, 3]


def test_only_what_training_wrote_later_is_listed_for_setting_aside():
    for number, iteration in enumerate([1, 2, 3, None, 4]):
        save(f"episode-{number}.npz", iteration=iteration)
    Path("episode-5.npz").write_text("mine")
    assert [file.name for file in written_after(Path(), 2)] == ["episode-4.npz", "episode-2.npz"]


def test_every_npz_in_a_folder_is_read_in_the_order_of_its_number():
    names = ["Episode-2.npz", "day2/episode-0.npz", "ep4.npz", "episode-3.NPZ", "episode-10.npz", "episode_1.npz"]
    for index, name in enumerate(names):
        save(f"set/{name}", reward=np.full(3, index))
    save("set/.ipynb_checkpoints/episode-0.npz")
    for name in ("._episode_1.npz", "notes.txt"):
        Path("set", name).write_text("no episode")
    Path("set/day2/loop").symlink_to("..")
    assert load("set").reward[1::4].flatten().tolist() == list(range(6))
    np.savez("set/day2/other.npz", obs=np.zeros(3))
    assert "other.npz lacks 'reward'" in refusal("set")


def test_a_pipe_or_a_dead_link_is_refused_and_not_waited_for():
    Path("set").mkdir()
    os.mkfifo("set/b.npz")
    assert "b.npz is not a whole" in refusal("set")
    Path("set/a.npz").symlink_to("nowhere")
    assert "a.npz is not a whole" in refusal("set")


@pytest.mark.parametrize(
    "changes",
    [
        {name: GOOD[name].astype(">f8") for name in ("observation", "action", "reward")},
        {"observation": np.arange(4, dtype=">i2")[:, None], "reward": GOOD["reward"].astype(np.longdouble)},
        {"action": GOOD["action"].astype(np.float16), "reward": [1, 2, 3]},
        {"terminated": 0.0},
        {"terminated": [False]},
        {"terminated": [False] * 3},
        {"format_version": None},
        {"discount": np.ones(3)},
        {"infos": np.array([{}, {}]), "notes": "by hand"},
    ],
)
def test_other_ways_to_write_the_same_episode_read_the_same(changes):
    assert_close(load(save("other.npz", **changes)), load(save()))


def test_fortran_order_and_a_flag_for_each_step_are_read_rightly():
    observation = np.asfortranarray(np.arange(8.0).reshape(4, 2))
    steps = load_trajectories(save(observation=observation, terminated=[0, 0, 1]), TensorSpec((2,)), SPECS[1])
    assert steps.observation.flatten().tolist() == list(range(8)) and steps.discount[-1] == 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"terminated": "False"}, "terminated holds something other than numbers"),
        ({"terminated": np.nan}, "terminated holds NaN"),
        ({"terminated": 0.5}, "terminated holds 0.5"),
        ({"terminated": [False, True, False]}, "terminated before its last step"),
        ({"terminated": [False] * 4}, "one for each of its 3 steps"),
        ({"reward": [1, 1e300, 1]}, "reward holds 1e+300, which float32 cannot hold"),
        ({"observation": np.full((4, 1), -1e300)}, "observation holds -1e+300"),
        ({"reward": np.ones(3, complex)}, "other than numbers"),
        ({"observation": np.zeros((3, 1))}, "observation is (3, 1), not (4, 1)"),
        ({"action": None}, "action is missing"),
        ({"discount": [1, 1, 0]}, "end in 0 just if terminated"),
        ({"discount": [2, 1, 1]}, "from 0 to 1"),
        ({"discount": np.ones(4)}, "discount is (4,), not (3,)"),
        ({"format_version": 3}, "reads up to 2"),
        ({"format_version": "one"}, "format_version is not one number"),
        ({"action": np.array([[-90.0], [20], [85]])}, "its actions run from -90 to 85, but their bounds are -2 and 2"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(changes, words):
    assert words in refusal(save(**changes))


@pytest.mark.parametrize("value", [0.5, 2.0**63, np.uint64(2**63)])
def test_a_number_that_an_integer_cannot_hold_is_refused(value):
    with pytest.raises(UserError, match=r"observation holds .* which int64 cannot hold"):
        load_trajectories(save(observation=np.full((4, 1), value)), TensorSpec((1,), "int64"), SPECS[1])


def test_a_pickle_is_never_opened():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("made",)

    assert "pickled objects" in refusal(save(reward=np.array([Payload()] * 3)))
    with pytest.raises(UserError, match="pickled objects"):
        specs_in(Path(save(specs=np.array(Payload()))))
    assert not Path("made").exists()


def test_rewards_must_have_the_environments_shape_and_some_episode_a_step():
    changes = {"action": np.zeros(3, int), "reward": np.ones((3, 2))}
    with pytest.raises(UserError, match=r"0.npz does not fit this environment: reward is \(3, 2\), not \(3,\)"):
        trained(OffPolicySpy, world("Counter"), 1, demonstrations=save(**changes), **REPLAY)
    empty = {"observation": np.zeros((1, 1)), "action": np.zeros(0, int), "reward": np.zeros(0)}
    with pytest.raises(UserError, match="only episodes with no steps"):
        trained(OffPolicySpy, world("Counter"), 1, demonstrations=save(**empty), **REPLAY)


@pytest.mark.parametrize("field", ["demonstrations", "dataset"])
def test_any_file_that_was_recorded_with_other_action_bounds_is_refused(field):
    def task(bound):
        return {"create_environment.env_kwargs": {"action_space": spaces.Box(-bound, bound, (1,))}}

    for bound in (2, 90):
        make = lambda bound=bound: world("Counter", 1, *task(bound).values())  # noqa: E731
        trainer_for(make, Spy, f"demos/{bound}", num_iterations=1, save_trajectories=True).train()
    with pytest.raises(UserError, match=r"90/trajectories/.*runs from -90.0 to 90.0, not from -2.0 to 2.0"):
        quickly("sac", "tests.worlds:Counter", params=task(2), compile=False, **{field: "demos"})


def test_a_truncated_file_or_a_flipped_bit_is_refused_or_changes_nothing():
    written(rows_of([0, 1, 1, 2]).time_step()._replace(discount=torch.tensor([[1.0], [0], [1], [1]])), specs="text")
    whole, expected, draw = Path(FILE).read_bytes(), load(), random.Random(0)
    for index in range(len(whole)):
        flipped = whole[:index] + bytes([whole[index] ^ 1 << draw.randrange(8)]) + whole[index + 1 :]
        for damaged in (flipped, whole[:index]) if index % 10 == 0 else (flipped,):
            Path(FILE).write_bytes(damaged)
            try:
                assert all(a.equal(b) for a, b in zip(nest.flatten(load()), nest.flatten(expected), strict=True))
            except UserError as error:
                assert FILE in str(error) and "\n" not in str(error)


@hypothesis.settings(max_examples=100, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(st.sampled_from([*GOOD, "discount", "extra"]), st.data())
def test_any_array_in_any_place_is_read_as_written_or_refused(name, data):
    shapes = st.just(np.shape(GOOD.get(name, GOOD["reward"]))) | arrays_of.array_shapes(min_dims=0, min_side=0)
    dtypes = arrays_of.scalar_dtypes() | arrays_of.unicode_string_dtypes(max_len=3)
    given = GOOD | {name: data.draw(arrays_of.arrays(dtypes, shapes))}
    try:
        steps = load(save(**given))
    except UserError as error:
        assert FILE in str(error) and "\n" not in str(error) and name != "extra"
        return
    assert np.array_equal(steps.observation[:, 0], given["observation"].astype(np.float32))
    assert np.array_equal(steps.action[:-1, 0], given["action"].astype(np.float32).clip(-2, 2))
    assert np.array_equal(steps.reward[1:, 0], given["reward"].astype(np.float32))
    assert (steps.discount[-1] == 0) == bool(np.ravel(given["terminated"])[-1])


def header(shape, dtype="<f4"):
    np.lib.format.write_array_header_1_0(head := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    return head.getvalue()


def with_members(method=zipfile.ZIP_DEFLATED, **members):
    with zipfile.ZipFile(save(**dict.fromkeys(members)), "a", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return FILE


@contextlib.contextmanager
def within_a_megabyte():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("members", "words"),
    [
        (lambda: {"reward": header((10**15,))}, "states the shape"),
        (lambda: {"reward": header((-1, -3)) + bytes(12)}, "states the shape"),
        (lambda: {"reward": header((3,)) + bytes(10**7)}, "states the shape"),
        (lambda: {"reward": b"\x93NUMPY\x02\x00\xff\xff\xff\x7f" + b" " * 10**7}, "not a whole trajectory file"),
        (lambda: {"observation": header((4, 10**6)) + bytes(16 * 10**6)}, "does not fit"),
        (lambda: {"terminated": header((), "<U2000000") + bytes(8 * 10**6)}, "other than numbers"),
        (lambda: {"method": zipfile.ZIP_BZIP2, "reward": header((3,)) + bytes(12)}, "is not packed as"),
    ],
)
def test_a_bomb_is_refused_before_it_is_unpacked(members, words):
    with_members(**members())
    with within_a_megabyte():
        assert words in refusal()


def test_an_array_that_is_not_needed_is_not_unpacked():
    with_members(video=header((10**7,), "|u1") + bytes(10**7), specs=header((), "<U2500000") + bytes(10**7))
    with within_a_megabyte():
        assert len(load().reward) == 4 and specs_in(Path(FILE)) == ""


@pytest.mark.parametrize(("steps", "memory"), [(10**7 + 1, 10**12), (10**6, 8 * 10**7)])
def test_an_episode_beyond_the_limits_is_refused_before_it_is_unpacked(steps, memory, monkeypatch):
    monkeypatch.setattr("alf_lite.replay.trajectories.memory_of", lambda device: memory)
    shapes = {"observation": (steps + 1, 1), "action": (steps, 1), "reward": (steps,)}
    with_members(**{name: header(shape, "|u1") + bytes(shape[0]) for name, shape in shapes.items()})
    with within_a_megabyte():
        assert "Split it into shorter ones" in refusal()
