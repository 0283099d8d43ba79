import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from PIL import Image

import alf_lite
from alf_lite import TensorSpec, UserError
from alf_lite.replay import load_trajectories
from alf_lite.replay.trajectories import episode_reader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ID, DATA = "lab/task-v0", Path("store/lab/task-v0/data")
VECTOR, FRAME = spaces.Box(-9, 9, (1,)), spaces.Box(0, 255, (32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def _store(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))


def create(space=VECTOR, episodes=None, infos=None, **options):
    """Each episode is its observations, and the one action that it takes on all of its steps."""
    import minari
    from minari.data_collector import EpisodeBuffer

    def buffer(observations, action, steps=2):
        ends = {"terminations": [False] * (steps - 1) + [True], "truncations": [False] * steps, "infos": infos}
        return EpisodeBuffer(observations=observations, actions=np.full(steps, action), rewards=[1.0] * steps, **ends)

    buffers = [buffer(*each) for each in episodes or [(np.arange(3, dtype=np.float32)[:, None], 1)]]
    minari.create_dataset_from_buffers(ID, buffers, observation_space=space, action_space=spaces.Discrete(2), **options)


def load(spec=TensorSpec((1,))):  # noqa: B008
    return load_trajectories(ID, spec, TensorSpec((), "int64"))


def change_metadata(**changes):
    metadata = json.loads((file := DATA / "metadata.json").read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))


def replace_observations(value=None, **options):
    import h5py

    with h5py.File(DATA / "main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        if options:
            file.create_dataset("episode_0/observations", **options)
        else:
            file["episode_0/observations"] = value


def test_an_id_names_a_downloaded_dataset_whose_episodes_end_as_their_last_steps_do():
    with pytest.raises(UserError, match=f"does not exist. If it is a Minari id, run: minari download {ID}"):
        alf_lite.train("cql", dataset=ID, root_dir="run")
    create()
    assert load().observation.flatten().tolist() == [0, 1, 2] and load().discount.flatten().tolist() == [1, 1, 0]


def test_a_dataset_with_text_trains_by_its_id_and_the_policy_reads_the_text():
    missions = ["go left", "go right"]
    space = spaces.Dict(mission=spaces.Text(8, charset="abcdefghijklmnopqrstuvwxyz "), place=VECTOR)
    place = np.zeros((3, 1), np.float32)
    create(space, [({"mission": [each] * 3, "place": place}, action) for action, each in enumerate(missions)])
    small = {"num_iterations": 1, "num_updates_per_train_iter": 30, "mini_batch_size": 16, "compile": False}
    params = {"Adam.lr": 1e-2, "EncodingNetwork.fc_layer_params": (16,)}
    alf_lite.train("cql", dataset=ID, root_dir="run", seed=0, params=params, **small)
    policy = alf_lite.load("run")
    assert [policy({"mission": each, "place": place[0]}) for each in missions] == [0, 1]


@pytest.mark.parametrize("jpeg_encoding", [True, False])
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_frames_are_read_as_minari_reads_them(data_format, jpeg_encoding):
    import minari

    if data_format == "arrow":
        pytest.importorskip("pyarrow")
    frames = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    create(spaces.Tuple([FRAME]), [((frames,), 0)], data_format=data_format, jpeg_encoding=jpeg_encoding)
    (found,) = load((TensorSpec(FRAME.shape, "uint8"),)).observation
    assert np.array_equal(found[:, 0], minari.load_dataset(ID)[0].observations[0])


def test_the_environment_that_a_dataset_names_is_never_made():
    create()
    change_metadata(env_spec=EnvSpec("Task-v0", "os:mkdir", kwargs={"path": "made"}).to_json())
    assert len(load().reward) == 3
    change_metadata(action_space=None)
    with pytest.raises(UserError, match=r"metadata.json lacks action_space"):
        load()
    assert not Path("made").exists()


def test_a_frame_in_another_format_than_jpeg_is_not_decoded():
    create(FRAME, [(np.zeros((3, 32, 32, 3), np.uint8), 0)])
    Image.new("RGB", (32, 32)).save(encoded := io.BytesIO(), "PNG")
    replace_observations(np.tile(np.frombuffer(encoded.getvalue(), np.uint8), (3, 1)))
    with pytest.raises(UserError, match="no whole episode 0: cannot identify image"):
        load(TensorSpec(FRAME.shape, "uint8"))


def test_an_episode_may_neither_read_other_files_nor_state_a_huge_shape():
    import h5py

    create()
    Path("private").write_bytes(bytes(12))
    for options, words in [
        ({"value": h5py.ExternalLink("other.hdf5", "/")}, "link to data elsewhere"),
        ({"shape": (3, 1), "dtype": "f4", "external": [("private", 0, 12)]}, "link to data elsewhere"),
        ({"shape": (10**13, 1), "dtype": "f4", "chunks": (1000, 1)}, "unpacks to more than"),
    ]:
        replace_observations(**options)
        with pytest.raises(UserError, match=words):
            load()


def test_damaged_metadata_is_refused_in_one_line():
    create()
    whole, draw = (DATA / "metadata.json").read_text(), random.Random(0)
    huge = json.dumps({"type": "MultiBinary", "n": 10**12})
    for _ in range(60):
        (DATA / "metadata.json").write_text(whole)
        key = draw.choice(["observation_space", "action_space", "total_episodes", "data_format"])
        change_metadata(**{key: draw.choice([None, -1, 10**30, 2.5, "x", "{}", [], huge])})
        with pytest.raises(UserError, match=r"\A.*lab/task-v0.*\Z"):
            load()


def test_the_infos_that_a_run_asks_for_are_read():
    create(infos={"cost": np.array([0, 2.5, 1]), "inner": {"depth": np.arange(3)}})
    read, _ = episode_reader(ID, (TensorSpec((1,)), TensorSpec((), "int64"), None), ["cost"])
    assert {key: each.flatten().tolist() for key, each in read(0).env_info.items()} == {"cost": [0, 2.5, 1]}
