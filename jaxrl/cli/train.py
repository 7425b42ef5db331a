"""`jaxrl train`."""

from converters.commands.dispatch import Commands, add_job_command, read_job
from jaxrl import api


def register(commands: Commands) -> None:
    add_job_command(commands, train)


def train(job: list[str]) -> None:
    """Train a model. The same command run again resumes from the newest checkpoint."""
    api.train(read_job(job))
