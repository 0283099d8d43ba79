import contextlib
import pickle
import threading

import pytest
import torch

from alf_lite import UserError
from alf_lite.config.portable_call import PortableCall
from alf_lite.system.worker import ProcessWorker, pack


def test_a_call_takes_and_gives_plain_values_and_names_one_that_cannot_travel():
    class Local:
        def apply(self, function):
            return function(self)

    with contextlib.closing(ProcessWorker("a worker")) as worker:
        worker.build(PortableCall(Local, light=True))
        worker.receive()
        assert type(worker.call("apply", lambda served: served)) is Local
        for unsendable in (threading.Lock(), lambda _: threading.Lock()):
            with pytest.raises(UserError, match="cannot be sent to another process"):
                worker.call("apply", unsendable)
        assert [worker.call("apply", lambda _, each=each: each) for each in (None, 0, b"")] == [None, 0, b""]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.bfloat16])
def test_a_tensor_arrives_as_a_copy_of_the_same_dtype(dtype):
    sent = torch.eye(3, dtype=dtype)[:, :2]
    got = pickle.loads(pack({"a": sent}))["a"]
    assert got.dtype == dtype and got.equal(sent) and not got.zero_().equal(sent)
