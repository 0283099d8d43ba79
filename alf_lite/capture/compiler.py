"""From a recording to a shared library, which is kept for later runs.

The compiler runs in a process of its own, so that a run holds none of its memory.
"""

import functools
import hashlib
import operator
import os
import pickle
import platform
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from alf_lite.capture import rewrites
from alf_lite.capture.recording import Recording
from alf_lite.checks.errors import WorkerError
from alf_lite.ops import torch_private

_OPTIONS = {
    # Random numbers come from torch's own generator, so they are the ones that eager code would draw.
    "fallback_random": True,
    "size_asserts": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # Below this many elements, waking a second thread takes longer than the work.
    "cpp.min_chunk_size": 8192,
}


@dataclass(frozen=True)
class _Node:
    name: str


def is_installed() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None


def library_of(recording: Recording) -> Path:
    """Where its code is, or will be, kept. That is made for one processor, release of torch and number of threads."""
    machine = platform.platform(), sorted(torch.cpu.get_capabilities().items())
    made_for = machine, torch.__version__, [Path(each).read_bytes() for each in (__file__, rewrites.__file__)]
    name = hashlib.sha256(repr((recording.text, torch.get_num_threads(), made_for)).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "alf_lite", name[:32], "program.so")


def compile_library(recording: Recording) -> None:
    folder = library_of(recording).parent
    folder.parent.mkdir(parents=True, exist_ok=True)
    nodes = recording.graph.nodes
    steps = [(each.name, each.op, str(each.target), fx.map_arg((each.args, each.kwargs), _named)) for each in nodes]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        done = subprocess.run(
            [sys.executable, "-c", f"from {__name__} import _main; _main()"],
            input=pickle.dumps((steps, recording.layouts, torch.get_num_threads(), Path(scratch))),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        if done.returncode:
            raise WorkerError(done.stderr.decode(errors="replace")[-600:])
        try:
            Path(scratch, "kept").rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process was first.
                raise


def _named(node: fx.Node) -> Any:
    return _Node(node.name)


def _main() -> None:
    steps, layouts, threads, scratch = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(threads)
    graph, nodes = fx.Graph(), dict[_Node, Any]()
    for name, kind, target, given in steps:
        if kind == "call_function":
            is_torch = target.startswith("aten.")
            target = functools.reduce(getattr, target.split("."), torch.ops) if is_torch else operator.getitem
        given = fx.node.map_aggregate(given, lambda each: nodes[each] if isinstance(each, _Node) else each)
        nodes[_Node(name)] = graph.create_node(kind, rewrites.BY_OPERATION.get(target, target), *given)
    inputs = [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]
    options = {**_OPTIONS, "aot_inductor.output_path": str(scratch / "built" / "program.so")}
    with torch.no_grad():
        library = Path(torch_private.compile_to_library(fx.GraphModule({}, graph), inputs, options))
    (kept := scratch / "kept").mkdir()
    for calls in library.parent.glob("*.wrapper.json"):  # The operations that the library leaves to torch.
        calls.rename(kept / "program.json")
    library.rename(kept / "program.so")
