"""Run commands in namespaces of their own, with no network but loopback.

Ray asks cloud metadata addresses about its machine whenever it starts, so tests start it only in here.
Every process inside ends with the command.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.building import ROOT

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@functools.cache
def obstacle():
    try:
        trial = subprocess.run([*_UNSHARE, *_WITH_LOOPBACK, "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return trial.stderr.strip() if trial.returncode else None


@contextlib.contextmanager
def isolated(*command):
    """The running command; ``python`` is this interpreter. Leaving the block kills all that it started."""
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no network namespace can be made: {reason}")
    # Ray's socket paths must be short, which pytest's own folders are not.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **os.environ,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": str(ROOT),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*_UNSHARE, *_WITH_LOOPBACK, *map(str, command)], env=environment, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()


def run_isolated(*command):
    with isolated(*command) as process:
        output, _ = process.communicate(timeout=200)
    assert process.returncode == 0, output
    return output
