import pytest

from alf_lite import TrainerConfig
from alf_lite.sources import Unroll
from alf_lite.sources.epochs import Epochs
from alf_lite.sources.replay import Replay
from tests.building import OffPolicySpy, rows_of, trained, world


@pytest.mark.parametrize("size", [2, 4, 99])
@pytest.mark.parametrize("writes", [None, "observation", "valid"])
def test_each_epoch_covers_the_steps_as_they_were_collected_whatever_was_written_into_a_minibatch(size, writes):
    config = TrainerConfig("run", num_updates_per_train_iter=3, mini_batch_length=1, mini_batch_size=size)
    spy = OffPolicySpy((), (), bootstrap_rows=0)
    source, rows, seen = Epochs(spy, config, None), rows_of([0, 1, 2, 0, 1]), []
    source.add(Unroll(rows, rows, 4))
    for batch in map(source.cut, source.plans()):
        seen += batch.observation[batch.valid].flatten().tolist()
        if writes:
            getattr(batch, writes).zero_()
    assert [sorted(seen[start : start + 3]) for start in range(0, len(seen), 3)] == [[0, 1, 3]] * 3


@pytest.mark.parametrize("base", [Epochs, Replay])
def test_a_subclass_that_overrides_batches_is_trained_on_those(base):
    class Doubled(base):
        def batches(self):
            return (batch._replace(reward=2 * batch.reward) for batch in super().batches())

    spy = trained(OffPolicySpy, world("Counter"), 1, batch_source=Doubled, mini_batch_length=4)
    assert [batch.reward.max() for batch in spy.batches] == [2] * len(spy.batches) != []
