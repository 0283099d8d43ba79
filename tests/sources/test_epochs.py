import pytest

from alf_lite.sources import Window
from alf_lite.sources.epochs import minibatches
from tests.building import rows_of


@pytest.mark.parametrize("size", [2, 4, 99])
@pytest.mark.parametrize("writes", [None, "observation", "valid"])
def test_each_epoch_covers_the_steps_as_they_were_collected_whatever_was_written_into_a_minibatch(size, writes):
    seen = []
    for batch in minibatches(rows_of([0, 1, 2, 0, 1]), epochs=3, window=Window(0, 1, 0), size=size):
        seen += batch.observation[batch.valid].flatten().tolist()
        if writes:
            getattr(batch, writes).zero_()
    assert [sorted(seen[start : start + 3]) for start in range(0, len(seen), 3)] == [[0, 1, 3]] * 3
