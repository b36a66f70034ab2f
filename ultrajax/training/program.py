"""A config turned into compiled functions. It needs no data and no run directory."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.config.base import ENDLESS
from ultrajax.data.batch import Batch
from ultrajax.engine.forward import Forward
from ultrajax.engine.scheduler import Scheduler
from ultrajax.engine.score import Scorer
from ultrajax.errors import InputError
from ultrajax.models import eight_bit
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.context import Mode
from ultrajax.models.weights import Params
from ultrajax.optim import schedules
from ultrajax.optim.custom import OptimizerFactory
from ultrajax.optim.hyperparameters import Hyperparameters
from ultrajax.optim.optimizer import Optimizer
from ultrajax.parallel import padding
from ultrajax.parallel.layout import Layout
from ultrajax.parallel.mesh import Device, available_devices, build_mesh
from ultrajax.parallel.schedule import even_ranges
from ultrajax.parallel.sharding import Partitioner
from ultrajax.training.batch_split import layout_on, split_batch
from ultrajax.training.bfloat16_sums import Bfloat16Sums
from ultrajax.training.compiled_step import CompiledStep
from ultrajax.training.gradients import Accumulation, DeviceShare, LossAndGrads, OverDevices
from ultrajax.training.length import RunLength
from ultrajax.training.methods import enabled_methods
from ultrajax.training.methods.base import Metrics, Setting
from ultrajax.training.objective import Objective
from ultrajax.training.pipeline import Pipeline
from ultrajax.training.state import LossScale, TrainState, state_shardings
from ultrajax.training.step import train_step
from ultrajax.training.tasks.choice import task_of
from ultrajax_kernels.backends import UnsupportedBackend, current_target, record_choices

_FSDP_PRECISIONS = {"disabled": "float32", "bf16": "bfloat16", "f16": "float16"}


class Phase(NamedTuple):
    """What can differ between the compiled steps of one run."""

    dtype: jnp.dtype
    mode_fields: tuple[tuple[str, Any], ...]  # those that training methods set


class Program:
    def __init__(
        self,
        config: Config,
        *,
        vocab_size: int,
        train_tokens: int,
        devices: Sequence[Device] | None = None,
        layout: Layout | None = None,
        fused: int = 1,
        optimizer: OptimizerFactory | None = None,
        length: RunLength | None = None,
    ) -> None:
        """By default the devices are those at hand, and the layout is the config's for them.

        `fused` micro-batches at a time run as one; it must divide their number. A later stage is
        given the `length` of its run.
        """
        devices = devices or available_devices(config.parallel)
        self.layout = layout = layout or layout_on(config, devices)
        self.config = config = split_batch(config, layout.replicas)
        training, parallel = config.training, config.parallel
        mixed = parallel.fsdp.mixed_precision if layout.fsdp else None
        precision = _FSDP_PRECISIONS[mixed] if mixed else training.precision
        self.dtype = runtime.compute_dtype(precision)
        in_use = precision == "float8" and eight_bit.is_in_use(config.model.n_embd)
        self.precision = precision if in_use else self.dtype.name
        self.blueprint = Blueprint(config.model, vocab_size, training.frozen, self.dtype)
        self.device = devices[0]
        pipeline = parallel.pipeline
        self.partitioner = Partitioner(
            self.blueprint,
            build_mesh(layout, devices),
            fsdp=layout.fsdp,
            partition=parallel.tensor.partition,
            groups=even_ranges(config.model.n_layer, pipeline.groups) if pipeline.enabled else (),
        )
        self._offloads = layout.fsdp and parallel.fsdp.cpu_offload
        # On one device that is really there, arrays need no sharding and take JAX's default.
        is_plain = layout.devices == 1 and self.device in jax.local_devices() and not self._offloads
        self._is_placed = not is_plain
        self.micro_batches = training.gradient_accumulation_steps
        self.fused = fused
        self.train_tokens = train_tokens
        self.rows_per_step = training.batch_size * layout.replicas * self.micro_batches
        self.flops_per_token = self.blueprint.flops_per_token(training.block_size)
        self.length = length or RunLength.of(
            training,
            rows_per_step=self.rows_per_step,
            train_tokens=train_tokens,
            flops_per_token=self.blueprint.flops_per_token,
        )
        total_steps, weights = self.length.total_steps, self.blueprint.weights
        self.optimizer = Optimizer.of(
            config, weights, total_steps, self.dtype, self.partitioner.mesh, optimizer
        )
        self.decay_start = schedules.decay_start(config, total_steps)
        self.methods = enabled_methods(Setting(config, self.partitioner, self.optimizer))
        inference = Forward.for_inference(self.partitioner, self.dtype, training.deterministic)
        self.task = task_of(config, inference)
        self.scorer = Scorer(inference, training.isolate_documents)
        self.scheduler: Scheduler | None = None  # of the samples, once one is set up
        self.kernels: dict[str, str] = {}  # op -> back end, of the step traced last
        self._traced: dict[Phase, jax.stages.Traced] = {}
        self._lowered: dict[Phase, jax.stages.Lowered] = {}
        self._compiled: dict[Phase, jax.stages.Compiled] = {}

    def adopt(self, other: "Program") -> None:
        """Shares the work of a program that differs only in its hyperparameters and seed."""
        self._traced, self._lowered, self._compiled = other._traced, other._lowered, other._compiled
        self._shapes, self._make_state = other._shapes, other._make_state
        self.scorer, self.scheduler, self.kernels = other.scorer, other.scheduler, other.kernels

    def init_state(self, params: Params | None = None) -> TrainState:
        """The state at step 0, with new weights for those that are not given."""
        if params is not None and self._shardings:
            params = jax.device_put(
                self.partitioner.padded(params),
                {name: self._shardings.params[name] for name in params},
            )
        return self._make_state(runtime.seed_words(self.config.training.seed), params)

    def compile_init(self) -> None:
        """Spares `init_state()` its compilation."""
        self._make_state.lower(runtime.seed_words(0), None).compile()

    @functools.cached_property
    def _make_state(self) -> Any:
        def make_state(seed: jax.Array, params: Params | None) -> TrainState:
            params = params and self.partitioner.trimmed(params)
            return self._padded(self._initial_state(seed, params))

        return jax.jit(make_state, donate_argnums=1, out_shardings=self._shardings)

    def state_shapes(self) -> TrainState:
        """With their shardings and padding, if there is a mesh."""
        if not self._shardings:
            return self._shapes
        return jax.tree.map(padding.placed_like, self._shapes, self._shardings)

    def unpadded_shapes(self) -> TrainState:
        """Those within a step, and those that a checkpoint records."""
        return self._shapes

    def _padded(self, state: TrainState) -> TrainState:
        return jax.tree.map(padding.padded, state, self._shardings) if self._shardings else state

    @functools.cached_property
    def _shapes(self) -> TrainState:
        return jax.eval_shape(self._initial_state, runtime.seed_words(0), None)

    @functools.cached_property
    def _shardings(self) -> TrainState | None:
        if not self._is_placed:
            return None
        return state_shardings(self._shapes, self.partitioner, self._offloads)

    def batch_shapes(self) -> Batch:
        shape = (self.rows_per_step, self.config.training.block_size)
        sharding = self.partitioner.sharding(self.partitioner.rows) if self._is_placed else None
        ids: Any = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)
        return Batch(
            ids,
            ids,
            ids.update(dtype=jnp.float32),
            ids.update(dtype=bool),
            ids.update(shape=shape[:1], dtype=bool),
        )

    @functools.cached_property
    def local_rows(self) -> slice:
        """The rows of each step's batch that this process must read."""
        return self.partitioner.local_rows(self.rows_per_step)

    def place(self, batch: Batch) -> Batch:
        """The step's batch on the devices, from this process's `local_rows` of it."""
        if not self._is_placed:
            return jax.device_put(batch)
        return self.partitioner.put_rows(batch, self.rows_per_step, self.local_rows.start)

    def phase_at(self, step: int) -> Phase:
        """Of the step with this index, from 0."""
        warms_up = step < self.config.training.amp_warmup_steps
        fields = tuple(field for method in self.methods for field in method.mode_at(step).items())
        return Phase(jnp.dtype("float32") if warms_up else self.dtype, fields)

    def _phase(self, phase: Phase | jnp.dtype | None) -> Phase:
        """By default the one after every warm-up; a type alone replaces only that."""
        if isinstance(phase, Phase):
            return phase
        return self.phase_at(ENDLESS)._replace(dtype=self.dtype if phase is None else phase)

    def trace_step(self, phase: Phase | jnp.dtype | None = None) -> jax.stages.Traced:
        phase = self._phase(phase)
        if phase not in self._traced:
            step = functools.update_wrapper(functools.partial(self.step, phase), train_step)
            outputs = self._shardings and (self._shardings, self.partitioner.sharding(jax.P()))
            training, has_master = self.config.training, self.config.optimizer.master_weights
            settings = training.deterministic, has_master and training.recompute in ("none", "full")
            ahead = self.blueprint.layer_size * 4 if self._mode(phase.dtype).prefetches else 0
            merges = all(mixer.merges_products for mixer in self.blueprint.mixers)
            jitted = runtime.jit(
                step, phase.dtype, *settings, ahead, merges, donate_argnums=0, out_shardings=outputs
            )
            state, count = self.state_shapes(), len(Hyperparameters._fields)
            hyperparameters = jax.ShapeDtypeStruct(
                (count,), jnp.float32, sharding=state.step.sharding
            )
            inputs = self.task.input_shapes(self.batch_shapes())
            try:
                with record_choices() as choices:
                    self._traced[phase] = jitted.trace(state, inputs, hyperparameters)
            except UnsupportedBackend as error:
                raise InputError(f"model.kernels: {error}") from None
            self.kernels = dict(choices)
        return self._traced[phase]

    def lower_step(self, phase: Phase | jnp.dtype | None = None) -> jax.stages.Lowered:
        phase = self._phase(phase)
        if phase not in self._lowered:
            self._lowered[phase] = self.trace_step(phase).lower()
        return self._lowered[phase]

    def compile_step(self, phase: Phase | jnp.dtype | None = None) -> CompiledStep:
        """(state, batch) -> (state, metrics). The state passed in is used up."""
        phase = self._phase(phase)
        if phase not in self._compiled:
            self._compiled[phase] = self.lower_step(phase).compile()
        return CompiledStep(self._compiled[phase], self._hyperparameters)

    @functools.cached_property
    def _hyperparameters(self) -> jax.stages.Compiled:
        def hyperparameters(step: jax.Array) -> jax.Array:
            return self.optimizer.hyperparameters(step).packed()

        step = self.state_shapes().step
        jitted = jax.jit(hyperparameters, out_shardings=step.sharding, keep_unused=True)
        return jitted.lower(step).compile()

    def gradients(
        self, state: TrainState, batch: Batch, phase: Phase | None = None
    ) -> tuple[jax.Array, Params]:
        """The step's loss and its gradients before clipping, for checks."""
        return self._gradients(self._phase(phase))(state, batch)

    def compile_gradients(self) -> jax.stages.Compiled:
        """`gradients` of the last phase, compiled before any array exists."""
        gradients = self._gradients(self._phase(None))
        inputs = self.task.input_shapes(self.batch_shapes())
        return gradients.lower(self.state_shapes(), inputs).compile()

    def _gradients(self, phase: Phase) -> Any:
        def loss_and_grads(state: TrainState, batch: Batch) -> tuple[jax.Array, Params]:
            state = jax.tree.map(padding.trimmed, state, self._shapes)
            scale = state.loss_scale.value if phase.dtype == jnp.float16 else 1.0
            totals, _ = self._loss_and_grads(phase)(state, batch, scale)
            return totals.loss, jax.tree.map(lambda grad: grad / scale, totals.grads)

        return runtime.jit(loss_and_grads, phase.dtype)

    def step(
        self, phase: Phase, state: TrainState, batch: Batch, hyperparameters: jax.Array
    ) -> tuple[TrainState, Metrics]:
        """What `compile_step` compiles. The hyperparameters are packed."""
        if self._offloads:
            on_device = state_shardings(self._shapes, self.partitioner, offload=False).optimizer
            state = state._replace(optimizer=jax.device_put(state.optimizer, on_device))
        state, metrics = train_step(
            jax.tree.map(padding.trimmed, state, self._shapes),
            batch,
            loss_and_grads=self._loss_and_grads(phase),
            optimizer=self.optimizer.holding(Hyperparameters(*jnp.unstack(hyperparameters))),
            methods=self.methods,
            scales_loss=phase.dtype == jnp.float16,
            max_skipped_steps=self.config.training.max_skipped_steps,
            measured=self.blueprint.weights if self.config.training.log_layer_sizes else None,
        )
        return self._padded(state), metrics

    def _initial_state(self, seed: jax.Array, params: Params | None) -> TrainState:
        training = self.config.training
        weights, given = self.blueprint.weights, params or {}
        params = self.blueprint.init(seed) if weights.keys() - given.keys() else {}
        params |= {name: values.astype(weights[name].dtype) for name, values in given.items()}
        carry = None
        if training.tbptt_persist_across_steps:
            # No capacity is asked for: the schema admits only states of bounded size.
            carry = self.blueprint.init_carry(self.rows_per_step, 2**31, jnp.dtype("float32"))
        zero, params = jnp.int32(0), self.optimizer.stored(params)
        moments = self.optimizer.init(params)
        own = {method.name: method.init(params) for method in self.methods}
        return TrainState(zero, seed, params, moments, LossScale.initial(), zero, zero, carry, own)

    def _loss_and_grads(self, phase: Phase) -> LossAndGrads:
        training, pipeline = self.config.training, self.config.parallel.pipeline
        ordinary = Objective(Forward(self.partitioner, self._mode(phase.dtype)), self.task)
        objective = ordinary.in_mode(**dict(phase.mode_fields))
        share: DeviceShare = (
            Pipeline(objective, pipeline, self.micro_batches)
            if pipeline.enabled
            else Accumulation(
                objective, self.micro_batches // self.fused, training.tbptt_chunk_size
            )
        )
        if not self.config.optimizer.master_weights:
            share = Bfloat16Sums(objective, share.micro_batches, share)
        plain = OverDevices(share, self.partitioner, training.isolate_documents)
        loss_and_grads: LossAndGrads = plain
        for method in self.methods:
            loss_and_grads = method.loss_and_grads(loss_and_grads, plain, ordinary)

        def of_task(state: TrainState, inputs: Any, scale: jax.Array | float) -> Any:
            batch, aux = self.task.completed(state, inputs, share.micro_batches)
            totals, carry = loss_and_grads(state, batch, scale)
            return totals._replace(aux=totals.aux | aux), carry

        return of_task

    def _mode(self, dtype: jnp.dtype) -> Mode:
        parallel, recompute = self.config.parallel, self.config.training.recompute
        is_stacked = any(weight.layers for weight in self.blueprint.weights.values())
        gathers_layers = is_stacked and self.layout.fsdp and self.layout.weight_shards > 1
        scans = self.blueprint.scans_layers(current_target().platform)
        if gathers_layers:
            # Only a loop keeps XLA from gathering many layers ahead.
            scans = self.config.model.scan_layers is not False
            rederives = parallel.fsdp.reshard_after_forward
        else:
            # A scan would hand its casts of the weights to every slice in flight.
            rederives = is_stacked and parallel.pipeline.enabled and scans
        rederives |= is_stacked and self.blueprint.is_quantised  # or all would be kept in 16 bits
        return Mode(
            dtype,
            training=True,
            scan_layers=scans,
            recompute="none" if recompute == "auto" else recompute,  # `Fitter` settles it
            deterministic=self.config.training.deterministic,
            eight_bits=self.precision == "float8" and dtype == self.dtype,
            split_axes=self.partitioner.split_axes,
            rederive_weights=rederives,
            # A pipeline would keep the last layer's whole weights for every slice in flight.
            prefetches=gathers_layers and scans and rederives and not parallel.pipeline.enabled,
            measured_layers=self.config.model.n_layer
            if self.config.training.log_layer_sizes
            else 0,
        )
