"""What an earlier command has left in `out` that this one can go on from."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ssd_lightning.errors import UserError
from ssd_lightning.runs.config import Config, without
from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.sweep.slurm import queued_job


def carry_over(
    left: Sequence[Run], runs: Sequence[Run], configs: Mapping[str, Config]
) -> tuple[list[Group], list[Run]]:
    """The earlier groups that can serve some of the runs that are `left`, and the runs that need new ones.

    An interrupted group stays as it was. A new run joins the training of any of the command's `runs` that differs
    from it only in `nms`.
    """
    groups = {folder: group for folder in {run.group_folder for run in runs} if folder and (group := _usable(folder))}
    trainings = {}
    for run in runs:
        if run.group_folder in groups:
            group = groups[run.group_folder]
            for training in group.trainings:
                if run.identity in {other.identity for other in training} and group.owns(training[0]):
                    trainings[_training(configs[run.identity])] = group, training

    resumed, fresh = {}, []
    for run in left:
        host, training = trainings.get(_training(configs[run.identity]), (None, []))
        member = run.identity in {other.identity for other in training}
        if host is None or (member and not host.owns(run)) or (not member and queued_job(host.folder)):
            fresh.append(run)
            continue
        resumed[host.folder] = host
        if not member:
            training.append(run)
            host.joining.append(run)
    return list(resumed.values()), fresh


def _usable(folder: Path) -> Group | None:
    with suppress(UserError):  # one of its folders was removed
        group = Group.read(folder)
        group.resumes = True
        if (group.trained.exists() or all(map(group.owns, group.runs))) and (group.last.exists() or queued_job(folder)):
            return group
    return None


def _training(config: Config) -> str:
    return json.dumps(without(config, "nms"))
