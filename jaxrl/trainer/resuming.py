"""Fits a job to the run that its folder holds."""

from contextlib import suppress
from dataclasses import replace

from jaxrl.config import Config
from jaxrl.errors import InputError
from jaxrl.formats.stores import suppress_refusals
from jaxrl.run.folder import RunFolder
from jaxrl.run.identity import Identity
from jaxrl.run.resumed_data import Resume
from jaxrl.trainer.edited_rewards import changed_rewards
from jaxrl.trainer.job import Job


def resumes_tied(config: Config, folder: RunFolder, overwrite: bool) -> bool:
    """Whether the job is to go on with a run that did not untie its head. The models are opened accordingly."""
    return (earlier := _continued(config, folder, overwrite)) is not None and not earlier.is_untied


def resumes_as_first_release(config: Config, folder: RunFolder, overwrite: bool) -> bool:
    """Whether the job is to go on with a run that the first release started. The models are opened accordingly."""
    return (earlier := _continued(config, folder, overwrite)) is not None and earlier.as_first_release


def fit_to_folder(job: Job, folder: RunFolder, overwrite: bool) -> Job:
    """The job as it goes on in the folder. With `overwrite`, any other run there is moved aside."""
    if not overwrite:
        return _resumed(job, folder)
    with suppress_refusals():
        if folder.holds_unfinished((resumed := _resumed(job, folder)).identity):
            return resumed
    folder.move_aside(job.config)
    if not job.policy.was_trained_tied and job.policy.base.has_unused_head():  # it was opened to resume that run
        raise InputError(f"The new run is to use the head that {job.policy.base} holds. Give the same command again.")
    if job.identity.as_first_release and job.policy.base.as_first_release:  # likewise
        raise InputError(f"The new run is to open {job.policy.base} in today's way. Give the same command again.")
    return job


def _continued(config: Config, folder: RunFolder, overwrite: bool) -> Identity | None:
    """The run that the job is to go on with, as far as its settings tell."""
    with suppress(InputError):  # a damaged folder is refused later, or overwritten
        if earlier := folder.earlier_job():
            return None if overwrite and (folder.final.exists() or earlier.changed_settings(config)) else earlier
    return None


def _resumed(job: Job, folder: RunFolder) -> Job:
    earlier, fingerprints = folder.earlier_job(), job.identity.fingerprints
    if not earlier or earlier.fingerprints["model.path"] != fingerprints["model.path"]:  # the folder refuses that
        return job
    config = job.data.sets["data.train"].reader.config
    data = Resume(folder, earlier, config).data(job.data)
    # A run keeps the fingerprints of the data that it started with.
    identity = replace(job.identity, fingerprints=fingerprints | {key: earlier.fingerprints[key] for key in data.sets})
    job = replace(job, identity=identity, data=data, algorithm=replace(job.algorithm, data=data.train))
    changed = earlier.changed_rewards | changed_rewards(job, earlier, folder)
    return replace(job, identity=replace(identity, changed_rewards=changed))
