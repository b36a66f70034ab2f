"""The training loop. Whatever happens between steps is a hook, and the loop knows none by name."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from ultrajax.errors import Interrupted
from ultrajax.parallel.consensus import StepConsensus
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.training.callbacks import Callbacks
from ultrajax.training.program import Program
from ultrajax.training.signals import StopRequest
from ultrajax.training.state import TrainState
from ultrajax.training.step import Metrics
from ultrajax.training.tasks.base import Batches, Task

_SAVE_AND_GO_ON = 0  # A request to save and stop is the number of a signal, and so prevails.


@dataclasses.dataclass
class LoopState:
    """Where the run stands after `step` updates. Hooks read it."""

    step: int
    state: TrainState
    position: dict[str, Any] | None  # in the data
    metrics: Metrics = dataclasses.field(default_factory=dict)  # on the device, maybe not yet there
    save_requested: bool = False


class Hook:
    """Work between steps. All processes have the same hooks, due at the same steps."""

    def start(self, loop: LoopState) -> None:
        """Before the first step of this launch."""

    def observe(self, loop: LoopState) -> None:
        """After every step. It must not wait for the device without need."""

    def requests_save(self) -> bool:
        """For a reason that only this process knows. All then save at one step, soon after."""
        return False

    def is_due(self, loop: LoopState) -> bool:
        return False

    def run(self, loop: LoopState) -> None:
        """When it is due, while training pauses."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Entered whenever training pauses."""
        return contextlib.nullcontext()

    def rescue(self, loop: LoopState) -> None:
        """The run is about to fail, but its state is sound."""

    def finish(self) -> None:
        """After the last step, or the one that a signal stops at."""

    def close(self) -> None:
        """However the loop ends."""


def run_loop(
    program_at: Callable[[int], Program],
    task: Task,
    loop: LoopState,
    batches: Batches,
    hooks: Sequence[Hook],
    callbacks: Callbacks,
    process_group: ProcessGroup,
) -> None:
    """Advances `loop` to the run's last step, or until a callback or a signal stops it."""
    with contextlib.ExitStack() as resources:
        program = program_at(loop.step)
        phase = program.phase_at(loop.step)
        train_step = program.compile_step(phase)
        for hook in reversed(hooks):  # so that the first may begin to time the steps
            resources.callback(hook.close)
            hook.start(loop)
        stop = resources.enter_context(StopRequest())
        consensus = resources.enter_context(StepConsensus(process_group, loop.step))
        signal = None
        while loop.step < program.length.last_step and not (signal or callbacks.stop_requested):
            if program_at(loop.step) is not program or program.phase_at(loop.step) != phase:
                with _paused(hooks):
                    program = program_at(loop.step)
                    phase = program.phase_at(loop.step)
                    train_step = program.compile_step(phase)
            with _rescuing(loop, hooks, process_group):
                batch, position = next(batches)
                inputs, figures = task.inputs(
                    batch, loop.state, loop.step, program.place, program.local_rows
                )
            loop.state, metrics = train_step(loop.state, inputs)
            loop.metrics = metrics | {name: jnp.float32(value) for name, value in figures.items()}
            loop.position = position
            loop.step += 1
            for hook in hooks:
                hook.observe(loop)
            request = _SAVE_AND_GO_ON if any(hook.requests_save() for hook in hooks) else None
            signal = consensus.at(loop.step, stop.signal_number or request)
            for hook in hooks:
                # Set anew for each, since a hook may have called a callback that stops the run.
                loop.save_requested = signal is not None or callbacks.stop_requested
                if hook.is_due(loop):
                    with _rescuing(loop, hooks, process_group, hook), _paused(hooks):
                        hook.run(loop)
        for hook in hooks:
            hook.finish()  # Here, where a second signal still acts.
        if signal:
            raise Interrupted(signal, loop.step)
    if callbacks.error is not None:
        raise callbacks.error


@contextlib.contextmanager
def _rescuing(
    loop: LoopState, hooks: Sequence[Hook], process_group: ProcessGroup, running: Hook | None = None
) -> Iterator[None]:
    """If the block fails, every hook but the `running` one may save what there is."""
    try:
        yield
    except Exception:
        # A save needs every process, and one that has not failed here would not join in.
        if process_group.all_give("rescue", [loop.step, type(running).__name__]):
            with _paused(hooks):
                for hook in hooks:
                    if hook is not running:
                        hook.rescue(loop)
        raise


@contextlib.contextmanager
def _paused(hooks: Sequence[Hook]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook.paused())
        yield
