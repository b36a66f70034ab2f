"""From `training.task` to its task."""

from ultrajax.config import Config
from ultrajax.engine.forward import Forward
from ultrajax.training.tasks.base import Task
from ultrajax.training.tasks.distill import Distill
from ultrajax.training.tasks.dpo import Dpo
from ultrajax.training.tasks.grpo import Grpo
from ultrajax.training.tasks.next_token import NextToken

_TASKS: dict[str, type[Task]] = {
    "next_token": NextToken,
    "dpo": Dpo,
    "grpo": Grpo,
    "distill": Distill,
}


def task_of(config: Config, inference: Forward) -> Task:
    return _TASKS[config.training.task.type](config, inference)
