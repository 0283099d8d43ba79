"""The loggers against their real libraries, offline. Those may call home, so they run with no network."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.building import metrics_of, quickly
from tests.isolation import run_isolated

TRAIN_AND_RESUME = """
import json, alf_lite
from tests.building import quickly
quickly(callbacks=[alf_lite.callbacks.{}], summary_interval=1)
alf_lite.train(None, root_dir="run", num_iterations=3)
"""
READ_WANDB = """
import glob, os, struct
from wandb.proto.wandb_internal_pb2 import Record

def records(path):
    # After a 7-byte header, the file is a LevelDB log: fragments with a checksum, length and kind, in 32 KiB blocks.
    data, at, whole = open(path, "rb").read(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""

ids, settings, lines = set(), {}, []
values = lambda items: {each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items}
# Two starts within one second get folders whose names are not in order.
for path in sorted(glob.glob("run/wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
    for record in records(path):
        ids |= {record.run.run_id} - {""}
        settings |= values(record.config.update)
        lines += [values(record.history.item)] if record.history.item else []
returns = [[line["env_steps"], line["return"]] for line in lines]
seen = {"runs": len(ids), "settings": settings, "returns": returns, "names": list(lines[-1])}
json.dump(seen, open("seen.json", "w"))
"""
READ_MLFLOW = """
import mlflow
client = mlflow.MlflowClient("sqlite:///mlflow.db")
runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
data = runs[0].data
assert runs[0].info.status == "FINISHED"
returns = [[each.step, each.value] for each in client.get_metric_history(runs[0].info.run_id, "return")]
seen = {"runs": len(runs), "settings": data.params | data.tags, "returns": returns, "names": list(data.metrics)}
json.dump(seen, open("seen.json", "w"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logger", "read"),
    [
        ("WandbLogger('mine', options={'mode': 'offline'})", READ_WANDB),
        ("MlflowLogger('mine', tracking_uri='sqlite:///mlflow.db')", READ_MLFLOW),
    ],
    ids=["wandb", "mlflow"],
)
def test_a_tracker_holds_the_settings_and_every_line_under_one_run(logger, read):
    run_isolated("python", "-c", TRAIN_AND_RESUME.format(logger) + read, "--uri=postgresql://me:hunter2@host/db")
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    seen, lines = json.loads(Path("seen.json").read_text()), metrics_of()
    assert seen["runs"] == 1 and seen["returns"] == [[line["env_steps"], line["return"]] for line in lines]
    assert len(lines) == 3 and set(lines[-1]) <= set(seen["names"])
    settings = {name: str(value) for name, value in seen["settings"].items()}
    assert (settings["ActorCriticAlgorithm.td_loss_weight"], settings["TrainerConfig.num_iterations"]) == ("0.5", "3")


def test_tensorboard_holds_the_metrics_of_training_and_of_evaluation():
    quickly(summary_interval=1, evaluate=True, eval_interval=1)
    for folder, name in (("train", "return"), ("eval", "eval_return")):
        events = EventAccumulator(f"run/{folder}").Reload().Scalars("metrics/return")
        assert [each.step for each in events] == [line["env_steps"] for line in metrics_of()]
        assert [each.value for each in events] == pytest.approx([line[name] for line in metrics_of()])
