"""``load``: from a run folder to a ``Policy``."""

import os
from collections.abc import Mapping
from typing import Any

from alf_lite.api.policy import Policy, policy_for
from alf_lite.api.training import bind_params, plain_errors
from alf_lite.playback.opening import algorithm_for, opened_run
from alf_lite.processes.generators import Generators
from alf_lite.runtime import run
from alf_lite.settings.conf import Conf
from alf_lite.settings.pretrained import saved_run_at
from alf_lite.storage.run_record import conf_file
from alf_lite.storage.stored_specs import StoredSpecs
from alf_lite.storage.weights import load_weights


def load(
    root_dir: str | os.PathLike[str],
    checkpoint: int | str = "latest",
    device: str = "cpu",
    *,
    params: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Policy:
    """The policy of a saved run. It makes no environment, unless the run stored no specs.

    Args:
        root_dir: the run folder, or a name such as ``"pretrained:ppo_humanoid"``.
        checkpoint: ``"latest"``, ``"best"`` or an iteration.
        device: where the policy runs, such as ``"cuda"``.
        params: as for ``train``. Pass here again what the run recorded as having no importable name.
        trust: let a run that somebody else wrote import the code that it names. Your own runs need none.
    """
    folder = saved_run_at(root_dir)
    # Loading leaves the caller's current run and random streams as they were.
    with plain_errors(), run.kept(), Generators():
        conf = Conf.stored(conf_file(folder, checkpoint), trust=trust)
        bind_params(conf, params or {})
        if specs := StoredSpecs.read(folder):
            algorithm = algorithm_for(folder, conf, specs, device)
        else:
            with opened_run(folder, conf, device=device) as (_, algorithm):
                pass
        load_weights(folder, algorithm, checkpoint)
    return policy_for(algorithm.eval(), folder)
