"""What the trainer does between steps: validate, save, sample and profile, each on its trigger."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.data import Data
from ultrajax.data.batch import Batch
from ultrajax.data.stages import StagedData
from ultrajax.engine.score import Score
from ultrajax.errors import Diverged
from ultrajax.inference.trained import TrainedModel
from ultrajax.models.weights import Params
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.runs import layout
from ultrajax.runs.directory import RunDirectory
from ultrajax.runs.manifest import FROZEN_CHECKSUM
from ultrajax.training.callbacks import Callbacks
from ultrajax.training.loop import Hook, LoopState
from ultrajax.training.methods.weight_average import averaged_params
from ultrajax.training.program import Program
from ultrajax.training.state import TrainState, to_arrays

logger = logging.getLogger(__name__)


class Validate(Hook):
    """Scores the held-out data, if there is any."""

    def __init__(
        self,
        program: Program,
        data: StagedData,
        run: RunDirectory,
        callbacks: Callbacks,
        process_group: ProcessGroup,
    ) -> None:
        self._program, self._run, self._callbacks = program, run, callbacks
        self._process_group = process_group
        self._parts, self._sets = data.stages[0].validation_parts, data.validation_sets
        self._rows = program.config.training.batch_size * program.layout.replicas
        self.loss: float | None = None
        self.step: int | None = None  # of that loss

    def compile(self, params: Params) -> None:
        if self._parts and self._program.task.validates_text:
            shapes = self._program.batch_shapes()
            batch = jax.tree.map(lambda a: np.zeros((self._rows, *a.shape[1:]), a.dtype), shapes)
            self._program.scorer.compile(params, batch)

    def start(self, loop: LoopState) -> None:
        if self._parts and self._run.launch.init is not None:
            self._run.write_json("pre_step_validation.json", self._score(loop))

    def is_due(self, loop: LoopState) -> bool:
        return bool(self._parts) and self._program.length.validates_at(loop.step)

    def run(self, loop: LoopState) -> None:
        line = self._score(loop)
        self._run.metrics.write(loop.step, line)
        self._callbacks.emit("on_validation", loop.step, line)

    def _score(self, loop: LoopState) -> dict[str, Any]:
        """A mix gives each figure by source, and as `val_loss` their mean by the mix's weights."""
        line: dict[str, Any] = {"val_loss": 0.0}
        note = ""
        for source, (weight, batches) in self._parts.items():
            score = self._scored(loop.state, batches)
            line["val_loss"] += weight * score.loss
            if source:
                figures = {"val_loss": score.loss, **score.subsets}
                line |= {f"{name}/{source}": value for name, value in figures.items()}
                note += f"  {source} {score.loss:.4f}"
            else:
                line |= score.subsets
                if not self._program.task.validates_text:
                    note += "".join(f"  {key} {value:.4f}" for key, value in score.subsets.items())
        for name, batches in self._sets.items():
            line[f"val_loss/{name}"] = loss = self._scored(loop.state, batches).loss
            note += f"  {name} {loss:.4f}"
        if (average := averaged_params(loop.state)) is not None:
            state = loop.state._replace(params=average)
            losses = (w * self._scored(state, each).loss for w, each in self._parts.values())
            line["val_loss_ema"] = sum(losses)
            note += f"  averaged weights {line['val_loss_ema']:.4f}"
        logger.info("step %d  validation loss %.4f%s", loop.step, line["val_loss"], note)
        self.loss, self.step = line["val_loss"], loop.step
        return line

    def _scored(self, state: TrainState, batches: Callable[[int], Iterator[Batch]]) -> Score:
        together = self._process_group.in_lockstep("validation", batches(self._rows))
        return self._program.task.score(self._program.scorer, state, together)


class Save(Hook):
    """Writes a checkpoint: by steps, by the clock, on request, and before the rate's decay."""

    def __init__(
        self, program: Program, run: RunDirectory, validation: Validate, callbacks: Callbacks
    ) -> None:
        self._program, self._run = program, run
        self._validation, self._callbacks = validation, callbacks
        self._saved_step, self._saved_at = 0, 0.0
        weights = program.blueprint.weights
        self._frozen = {f"params/{name}" for name, weight in weights.items() if weight.frozen}
        self._frozen_checksum: int | None = None

    def compile(self, params: Params) -> None:
        """These would otherwise hold up the first save."""
        self._run.checkpoints.get_ready()
        _are_finite.lower(params).compile()

    def start(self, loop: LoopState) -> None:
        launch = self._run.launch
        if self._frozen and launch.resume is not None and not launch.branches:
            self._frozen_checksum = launch.resume.meta[FROZEN_CHECKSUM]
        elif self._frozen:
            arrays = to_arrays(loop.state)
            frozen = {name: arrays[name] for name in sorted(self._frozen)}
            unpadded = to_arrays(self._program.unpadded_shapes())
            self._frozen_checksum = self._run.checkpoints.save_frozen(frozen, unpadded)
        self._saved_step, self._saved_at = loop.step, time.monotonic()

    def requests_save(self) -> bool:
        minutes = self._program.config.training.checkpoint_interval_minutes
        return time.monotonic() - self._saved_at >= 60 * minutes

    def is_due(self, loop: LoopState) -> bool:
        program, step = self._program, loop.step
        return loop.save_requested or program.length.saves_at(step) or step == program.decay_start

    def run(self, loop: LoopState) -> None:
        program, step, checkpoints = self._program, loop.step, self._run.checkpoints
        # The step refuses a non-finite gradient, but a finite one can still overflow a weight.
        if not _are_finite(loop.state.params):
            raise Diverged(
                f"Some weights are not finite after step {step}, so it is not saved. Earlier "
                "checkpoints are untouched. Try a lower optimizer.learning_rate."
            )
        meta = {
            "data_position": loop.position,
            "batch_size": program.config.training.batch_size,
            "total_steps": program.length.total_steps,
            "before_decay": step == program.decay_start,
        } | ({FROZEN_CHECKSUM: self._frozen_checksum} if self._frozen else {})
        arrays = to_arrays(loop.state)
        checkpoints.save(
            step,
            {name: array for name, array in arrays.items() if name not in self._frozen},
            meta,
            val_loss=self._validation.loss if self._validation.step == step else None,
            epoch=program.length.epoch_ending_at(step),
            unpadded=to_arrays(program.unpadded_shapes()),
        )
        in_background = program.config.parallel.checkpoint.async_write
        if self._callbacks.listen_to("on_save") or not in_background:
            checkpoints.wait()
        self._callbacks.emit("on_save", step, self._run.path / layout.CHECKPOINTS / str(step))
        self._saved_step, self._saved_at = step, time.monotonic()

    def rescue(self, loop: LoopState) -> None:
        if loop.step > self._saved_step:
            logger.warning("Saving step %d before stopping for an error.", loop.step)
            self.run(loop)

    def finish(self) -> None:
        self._run.checkpoints.wait()


class Sample(Hook):
    """Continues `generation.prompt`, if there is one, and keeps what the task has sampled."""

    def __init__(self, program: Program, data: Data, run: RunDirectory, params: Params) -> None:
        self._program, self._run = program, run
        self._model = TrainedModel(
            program.config, data.tokenizer, program.blueprint, params, 0, program.partitioner
        )
        program.scheduler = self._model.scheduler = program.scheduler or self._model.scheduler
        self.text: str | None = None

    def observe(self, loop: LoopState) -> None:
        if (text := self._program.task.sample) and self._program.length.logs_at(loop.step):
            self._run.append_sample(loop.step, text)

    def is_due(self, loop: LoopState) -> bool:
        program = self._program
        return program.config.generation.prompt is not None and program.length.samples_at(loop.step)

    def run(self, loop: LoopState) -> None:
        generation, training = self._program.config.generation, self._program.config.training
        self._model.params = loop.state.params
        self.text = self._model.generate(
            max_tokens=generation.max_tokens or training.block_size,
            context_strategy=training.context_strategy,
            seed=training.seed,
        )
        self._run.append_sample(loop.step, self.text)


class Profile(Hook):
    """Traces the steps of `logging.profile_steps`."""

    def __init__(self, steps: tuple[int, int] | None, run: RunDirectory) -> None:
        self._folder = run.trace_dir
        self._before, self._last = (steps[0] - 1, steps[1]) if steps and self._folder else (-1, -1)
        self._tracing = contextlib.ExitStack()

    def start(self, loop: LoopState) -> None:
        if self._before < loop.step < self._last or self.is_due(loop):
            self.run(loop)

    def is_due(self, loop: LoopState) -> bool:
        return loop.step in (self._before, self._last)

    def run(self, loop: LoopState) -> None:
        if loop.step < self._last:
            self._tracing.enter_context(jax.profiler.trace(str(self._folder)))
        else:
            self.close()

    def close(self) -> None:
        self._tracing.close()


@jax.jit
def _are_finite(params: Params) -> jax.Array:
    return jnp.stack([jnp.isfinite(weight).all() for weight in params.values()]).all()
