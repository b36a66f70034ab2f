"""Predicting the next token: pre-training, and supervised tuning on conversations."""

import jax

from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Aux, Mode
from ultrajax.training.tasks.base import Step, Task, Tokens


class NextToken(Task):
    def loss(
        self, model: LanguageModel, features: jax.Array, piece: Tokens, step: Step, mode: Mode
    ) -> tuple[jax.Array, Aux]:
        """The piece's part of the mean cross-entropy."""
        # Divided here, the head's gradient needs no pass of its own to be scaled.
        return model.loss(features, piece.targets, piece.weights / step.targets, mode), {}
