"""A password or token reaches what it is for, and no file, log or other tracker."""

import dataclasses
import json
import logging
from pathlib import Path

import pytest

import alf_lite
from alf_lite import Conf, UserError
from alf_lite.bin.command import main
from alf_lite.config import trust
from tests.building import quickly


@alf_lite.configurable
@dataclasses.dataclass
class Uploader(alf_lite.Callback):
    address: str = ""
    api_key: str = ""
    options: dict = dataclasses.field(default_factory=dict)
    seen = []

    def on_start(self, trainer):
        self.seen[:] = repr(self), json.dumps(trainer.settings)


def files_with(word):
    return [path for path in Path("run").rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "secret",
    [
        {"address": "postgresql://me:hunter2@host/db"},
        {"address": "postgresql://me:a@b/hunter2@host/db"},
        {"address": "https://hunter2@host/x"},
        {"address": "https://host/x?a=1&access_token=hunter2"},
        {"address": "host=db user=me password=hunter2"},
        {"api_key": "hunter2"},
        {"options": {"headers": {"Authorization": "Bearer hunter2"}}},
    ],
    ids=str,
)
def test_a_secret_from_python_reaches_only_its_owner(secret):
    quickly(callbacks=[Uploader(**secret)])
    assert "hunter2" in Uploader.seen[0] and "hunter2" not in Uploader.seen[1] and not files_with("hunter2")
    assert alf_lite.load("run")(0) in (0, 1, 2)
    with pytest.raises(UserError, match=r"stores no secret\. Pass it again"):
        alf_lite.train(None, root_dir="run", num_iterations=3)


def test_a_secret_in_a_conf_or_behind_a_macro_is_neither_stored_logged_nor_shown(caplog, capsys):
    caplog.set_level(logging.INFO)
    Path("mine.gin").write_text(
        "include 'ppo_cartpole.gin'\nTrainerConfig.callbacks = [@Uploader()]\nK = 'hunter2'\nUploader.api_key = %K\n"
        "Uploader.address = 'mysql://me:hunter2@host'\nTrainerConfig.unroll_length = 4"
    )
    for iterations in (1, 1, 2):
        flags = ["--conf=mine.gin", "--root_dir=run", f"--conf_param=TrainerConfig.num_iterations={iterations}"]
        assert main(["train", *flags]) == 0 and Uploader.seen[0].count("hunter2") == 2
    assert main(["train", "--conf=mine.gin", "--show"]) == 0
    assert "hunter2" not in caplog.text + Uploader.seen[1] + capsys.readouterr().out and not files_with("hunter2")
    assert Conf("run/config.gin").get("Uploader.address")["was"] == "mysql://me:***@host"


def test_what_only_resembles_a_secret_is_kept():
    plain = {
        "A.eos_token": "</s>",
        "A.token_file": "token.txt",
        "A.teacher_observation_key": "privileged",
        "A.uri": ["sqlite:///mlflow.db", "http://host:5000/a?b=c", "ssh://git@host/x", "me@host", "lr=1e-3"],
        "A.num_tokens": 3,
        "A.secret": 7,
    }
    assert trust.redacted_settings(plain) == plain
