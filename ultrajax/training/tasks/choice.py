"""From `training.task` to its task."""

from ultrajax.config import Config
from ultrajax.engine.forward import Forward
from ultrajax.training.tasks.base import Task
from ultrajax.training.tasks.next_token import NextToken


def task_of(config: Config, inference: Forward) -> Task:
    return NextToken(config, inference)
