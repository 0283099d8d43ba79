"""A strict second device for a machine that has none. Importing this adds it to the process for good.

Its tensors are plain ones whose memory is the host's, and each operation runs on the CPU. Mixing devices raises, as
on a GPU, and whatever would make a GPU's host wait is counted. It has CUDA's graph API, and the rules
that torch's source shows for it and for the fused optimizers. It says nothing about speed, or about CUDA itself.
"""

import collections
import contextlib
import gc
import os
import traceback

import optree
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("standin:0")
_HOST = torch.device("cpu")
aten = torch.ops.aten

#: For ``"to_device"``, ``"to_host"`` and ``"read"``, the lines of the package at which each happened.
waits = collections.defaultdict(list)
#: Set to refuse float64, as Apple's GPUs do.
lacks_float64 = False

_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# CUDA's kernels of these call item(), though no tag says so.
_HIDDEN_READS = {"normal.Tensor_Tensor", "normal.float_Tensor", "masked_fill.Tensor", "masked_fill_.Tensor"}
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These allocate and then call copy_, or only change how a tensor sees its storage.
_LEFT_TO_TORCH = {"_to_copy", "detach", "detach_", "lift_fresh", "alias"}
_library = torch.library.Library("aten", "IMPL")


@contextlib.contextmanager
def counting():
    waits.clear()
    yield waits


def _count(kind):
    if Graph.capturing:
        Graph.capturing.is_spoiled = True
        raise RuntimeError("operation not permitted when stream is capturing")
    frame, place = next(traceback.walk_stack(None))[0], None
    while frame and not place:
        if f"alf_lite{os.sep}" in (name := frame.f_code.co_filename) and not frame.f_code.co_name.startswith("<"):
            place = f"{os.path.basename(name)}:{frame.f_code.co_name}"
        frame = frame.f_back
    waits[kind].append(place)


def _storage(tensor, device):
    given = tensor.untyped_storage()
    made = torch._C._construct_storage_from_data_pointer(given.data_ptr(), device, given.nbytes())
    made.owner = given
    return made


def _tensor(like, storage):
    return _reshaped(torch._C._acc.create_empty_tensor((0,), like.dtype), like, storage)


def _reshaped(tensor, like, storage):
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *place)
    return tensor


def _on_host(tensor):
    storage = _storage(tensor, _HOST)
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def _check(operation, name, arguments, strangers):
    if name == "copy_":
        if _is_ours(arguments[0]) != _is_ours(arguments[1]) and arguments[0].numel():
            _count("to_device" if _is_ours(arguments[0]) else "to_host")
    elif name in _INDEXING:
        indices = [each for each in arguments[1] if each is not None]
        if not _is_ours(arguments[0]) or any(each.ndim and not _is_ours(each) for each in arguments[2:3]):
            raise RuntimeError(f"{operation} got tensors on two devices")
        if strangers:
            _count("to_device")
        if any(each.dtype == torch.bool for each in indices):
            _count("read")
    elif strangers or (name.endswith("_") and torch.is_tensor(arguments[0]) and not _is_ours(arguments[0])):
        raise RuntimeError(f"{operation} got tensors on two devices")
    elif not _READS.isdisjoint(operation.tags) or (
        operation.__name__ in _HIDDEN_READS and _is_ours(arguments[-1 if name.startswith("masked") else 1])
    ):
        _count("read")
    elif name.startswith("_fused_adam"):  # As check_fast_path_restrictions in ATen/native/ForeachUtils.h.
        for alike in zip(*arguments[:4], strict=True):
            strides = {
                tuple(s for s, size in zip(each.stride(), each.shape, strict=True) if size > 1) for each in alike
            }
            if len(strides) > 1 or len({each.dtype for each in (*alike, arguments[0][0])}) > 1:
                raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


def _call(operation, arguments, keywords):
    return operation(*arguments, **keywords)


def _written_by(operation, arguments, keywords):
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | keywords
    return optree.tree_leaves([given.get(each.name) for each in declared if each.is_write])


class Graph:
    """As a CUDA graph: capturing executes nothing, and a replay works on the addresses that were captured."""

    capturing = None
    replays = 0

    def __init__(self):
        self.calls, self.undo, self.is_spoiled = [], [], False

    def add(self, operation, arguments, keywords):
        if not self.calls and gc.isenabled():  # Any allocation might start a collection.
            gc.collect()
        if torch.Tag.inplace_view in operation.tags or operation.is_view:
            return _call(operation, arguments, keywords)
        self.undo += [(each, each.clone()) for each in _written_by(operation, arguments, keywords)]
        self.calls.append((operation, arguments, keywords, result := _call(operation, arguments, keywords)))
        return result

    def replay(self):
        Graph.replays += 1
        for operation, arguments, keywords, result in self.calls:
            made = optree.tree_leaves(_call(operation, arguments, keywords))
            for fixed, new in zip(optree.tree_leaves(result), made, strict=True):
                if fixed.data_ptr() != new.data_ptr():
                    fixed.copy_(new)

    def __del__(self):
        if type(self).capturing:
            type(self).capturing.is_spoiled = True


class Stream:
    def wait_stream(self, other):
        pass


#: The current stream is the last.
streams = [Stream()]


@contextlib.contextmanager
def _on_stream(stream):
    depth = len(streams)
    streams.append(stream)
    try:
        yield
    finally:
        del streams[depth:]


@contextlib.contextmanager
def _capturing(graph, stream, capture_error_mode):
    """As in torch/cuda/graphs.py, a capture that fails leaves its stream current."""
    streams.append(stream)
    Graph.capturing, generator = graph, torch.get_rng_state()
    try:
        yield
    finally:
        Graph.capturing = None
        torch.set_rng_state(generator)
        while graph.undo:
            torch.Tensor.copy_(*graph.undo.pop())
        if graph.is_spoiled:
            raise RuntimeError("operation failed due to a previous error during capture")
        streams.pop()


vars(torch.get_device_module(DEVICE)).update(
    CUDAGraph=Graph,
    Stream=Stream,
    graph=_capturing,
    stream=_on_stream,
    current_stream=lambda device=None: streams[-1],
    device=contextlib.nullcontext,
)


def _kernel(operation):
    name = operation._schema.name.partition("::")[2]

    def run(*arguments, **keywords):
        if name == "set_":
            return operation.redispatch(_CPU, *arguments, **keywords)
        ours, strangers, originals = [], [], {}

        def on_host(value):
            if isinstance(value, torch.Tensor):
                if value.device == DEVICE:
                    ours.append(value)
                    originals[id(view := _on_host(value))] = value
                    return view
                strangers.extend([value] * bool(value.ndim))
                originals[id(value)] = value
            elif type(value) in (list, tuple):
                return [*map(on_host, value)]
            return _HOST if type(value) is torch.device else value

        given = on_host(arguments), {key: on_host(value) for key, value in keywords.items()}
        _check(operation, name, arguments, strangers)
        result = Graph.capturing.add(operation, *given) if Graph.capturing else operation(*given[0], **given[1])

        def back(value):
            if not isinstance(value, torch.Tensor):
                return value
            if value.dtype == torch.float64 and lacks_float64:
                raise TypeError("this device has no float64")
            if (original := originals.get(id(value))) is not None and operation._schema.is_mutable:
                if _is_ours(original) and (original.shape, original.stride()) != (value.shape, value.stride()):
                    _reshaped(original, value, _storage(value, DEVICE))
                return original
            address = value.untyped_storage().data_ptr() if value.numel() else None
            for each in ours:
                if (shared := each.untyped_storage()).data_ptr() == address:
                    return _tensor(value, shared)
            return _tensor(value, _storage(value, DEVICE))

        return back(result) if isinstance(result, torch.Tensor) else optree.tree_map(back, result)

    return run


def _register():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or has(full, "CompositeImplicitAutograd") or name in _LEFT_TO_TORCH:
            continue
        _library.impl(rest, _kernel(getattr(getattr(aten, name), overload or "default")), "PrivateUse1")
    for cell in (aten._thnn_fused_lstm_cell, aten._thnn_fused_gru_cell):
        _library.impl(cell.default, _lstm_cell if "lstm" in str(cell) else _gru_cell, "AutogradPrivateUse1")


# torch has these two only for GPUs.
def _lstm_cell(from_input, from_hidden, cell, input_bias, hidden_bias):
    enter, forget, new, leave = (from_input + from_hidden + input_bias + hidden_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell


def _gru_cell(from_input, from_hidden, hidden, input_bias, hidden_bias):
    given, own = (from_input + input_bias).chunk(3, 1), (from_hidden + hidden_bias).chunk(3, 1)
    new = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
    return new.lerp(hidden, (given[1] + own[1]).sigmoid()), hidden


_register()


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    if storage.device.type != DEVICE.type:
        return clone(storage)
    view = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _HOST, storage.nbytes())
    return _storage(torch.empty(0, dtype=torch.uint8).set_(clone(view)), DEVICE)


torch.UntypedStorage.clone = _clone_storage


def _move_module(module, *arguments, move=torch.nn.Module.to, **keywords):
    """A parameter that moves to a GPU stays the same object."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return move(module, *arguments, **keywords)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


torch.nn.Module.to = _move_module


@torch.no_grad()
def _flatten_parameters(layer):
    """cuDNN keeps all the weights of a recurrent layer in one storage."""
    if all(map(_is_ours, weights := list(layer.parameters()))):
        pieces = torch.cat([each.flatten() for each in weights]).split([each.numel() for each in weights])
        for each, piece in zip(weights, pieces, strict=True):
            each.data = piece.view(each.shape)


torch.nn.RNNBase.flatten_parameters = _flatten_parameters
