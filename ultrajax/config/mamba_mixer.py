"""`model.sequence_kernel` and `model.mamba`, which Dragon and the Mamba architecture share."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, AliasChoices, Field, PositiveFloat, PositiveInt

from ultrajax.config.base import Section

LINEAR_ATTENTION = "linear_attention"
MAMBA1 = "mamba1_selective_scan"
MAMBA2 = "mamba2_state_space_duality"
MAMBA3 = "mamba3_state_space_duality"

MemorySystem = Literal[
    "linear_attention",
    "mamba1_selective_scan",
    "mamba2_state_space_duality",
    "mamba3_state_space_duality",
]

# The keys that only some mixers read.
_MAMBA3_KEYS = ("rope_fraction", "a_floor", "is_outproj_norm", "is_mimo")
_HEAD_KEYS = ("headdim", "ngroups", "norm_eps", "chunk_size")
OWN_KEYS = {
    MAMBA1: ("d_conv", "conv_bias", "dt_rank", "dt_scale"),
    MAMBA2: ("d_conv", "conv_bias", *_HEAD_KEYS, "a_init_min", "a_init_max"),
    MAMBA3: (*_HEAD_KEYS, *_MAMBA3_KEYS),
}
_POSITIVE_KEYS = {
    MAMBA1: ("dt_rank",),
    MAMBA2: (*_HEAD_KEYS, "a_init_min"),
    MAMBA3: (*_HEAD_KEYS, "a_floor", "dt_init_floor"),
}


class SequenceKernelConfig(Section):
    """A memory system and how to run it. Its name alone may stand for this table."""

    memory_system: MemorySystem = Field(validation_alias=AliasChoices("memory_system", "family"))
    """What mixes the tokens."""
    executor: Literal["reference", "dense_score_short_context"] = "reference"
    """Speed only: in chunks, or, for linear attention, all of a call's scores at once."""

    def broken_rules(self) -> Iterator[str]:
        if self.executor != "reference" and self.memory_system != LINEAR_ATTENTION:
            yield (
                f'executor = "{self.executor}" needs memory_system = "{LINEAR_ATTENTION}", '
                f'not "{self.memory_system}"'
            )


def _shortest(kernel: MemorySystem | SequenceKernelConfig) -> MemorySystem | SequenceKernelConfig:
    """One spelling per meaning, so that stored configs can be compared."""
    plain = isinstance(kernel, str) or kernel.executor == "reference"
    return memory_system_of(kernel) if plain else kernel


def memory_system_of(kernel: MemorySystem | SequenceKernelConfig) -> MemorySystem:
    return kernel if isinstance(kernel, str) else kernel.memory_system


SequenceKernel = Annotated[MemorySystem | SequenceKernelConfig, AfterValidator(_shortest)]


class MixerConfig(Section):
    """A Mamba mixer. A key's rule applies if the mixer in use reads that key."""

    d_state: PositiveInt = 16
    """Size of the state of each inner channel."""
    expand: PositiveInt = 2
    """Inner channels, as a multiple of `n_embd`."""
    d_inner: PositiveInt | None = None
    """Inner channels, as a number, in the place of `expand`."""
    d_conv: PositiveInt = 4
    """Mamba-1 and -2: tokens that the causal convolution spans."""
    conv_bias: bool = True
    """Mamba-1 and -2: give the convolution a bias."""
    dt_min: PositiveFloat = 0.001
    """Step sizes start log-uniform between this and `dt_max`."""
    dt_max: PositiveFloat = 0.1
    """Largest initial step size."""
    dt_init_floor: float = 1e-4
    """No step size starts below this."""
    dt_rank: int | None = None
    """Mamba-1: rank of the step size's projection; `n_embd` / 16, rounded up, if unset."""
    dt_scale: PositiveFloat = 1.0
    """Mamba-1: scales the initial weights of that projection."""
    headdim: int = 128
    """Mamba-2 and -3: inner channels per head, a divisor of their number."""
    ngroups: int = 1
    """Mamba-2 and -3: groups of heads that share B and C, a divisor of the number of heads."""
    norm_eps: float = 1e-5
    """Mamba-2 and -3: added to the mean square in the mixer's own norms."""
    a_init_min: float = 1.0
    """Mamba-2: decay rates start uniform between this and `a_init_max`."""
    a_init_max: float = 16.0
    """Mamba-2: largest initial decay rate."""
    chunk_size: int = 64
    """Mamba-2 and -3: tokens per chunk of the parallel form. Speed only."""
    rope_fraction: float = 0.5
    """Mamba-3: the share of the state that turns, 0.5 or 1."""
    a_floor: float = 1e-4
    """Mamba-3: least decay rate."""
    is_outproj_norm: bool = False
    """Mamba-3: apply an RMS norm to each head's output, before the gate."""
    is_mimo: bool = False
    """Mamba-3: must be false, as only one input and output per head is supported."""
    mimo_rank: int = 1
    """Has no effect without `is_mimo`."""
    use_fast_path: bool = True
    """If false, a scan left at `auto` in `kernels` goes token by token. Speed only."""

    @property
    def angles(self) -> int:
        """Mamba-3: pairs of state entries that turn."""
        return int(self.d_state * self.rope_fraction) // 2

    def inner_size(self, width: int) -> int:
        return self.d_inner or self.expand * width

    def inner_origin(self, width: int) -> str:
        """The keys that set `inner_size`, for messages."""
        if self.d_inner:
            return f"model.mamba.d_inner = {self.d_inner}"
        return f"model.mamba.expand = {self.expand} times model.n_embd = {width}"

    def broken_rules(self) -> Iterator[str]:
        yield from self._misordered("dt_min", "dt_max")

    def broken_rules_for(self, system: str, width: int) -> Iterator[str]:
        """The rules that depend on the memory system and on `model.n_embd`."""
        under = f'under model.sequence_kernel = "{system}"'
        values = {key: getattr(self, key) for key in _POSITIVE_KEYS.get(system, ())}
        for key, value in values.items():
            if value is not None and value <= 0:
                yield f"model.mamba.{key} = {value} must be greater than 0 {under}"
        if system in (MAMBA2, MAMBA3) and self.headdim and self.ngroups:
            yield from self._broken_head_rules(width)
        if system == MAMBA2:
            yield from self._misordered("a_init_min", "a_init_max")
        if system == MAMBA3 and self.is_mimo:
            yield f"model.mamba.is_mimo must be false {under}: MIMO is not supported"
        if system == MAMBA3 and self.rope_fraction not in (0.5, 1):
            yield f"model.mamba.rope_fraction = {self.rope_fraction} must be 0.5 or 1"
        elif system == MAMBA3 and not self.angles:
            yield (
                f"model.mamba.d_state = {self.d_state} times model.mamba.rope_fraction = "
                f"{self.rope_fraction} must be at least 2 {under}"
            )

    def _broken_head_rules(self, width: int) -> Iterator[str]:
        heads, rest = divmod(self.inner_size(width), self.headdim)
        inner = self.inner_origin(width)
        if rest:
            yield f"model.mamba.headdim = {self.headdim} must divide {inner}"
        elif heads % self.ngroups:
            yield (
                f"model.mamba.ngroups = {self.ngroups} must divide the {heads} heads "
                f"({inner} over model.mamba.headdim = {self.headdim})"
            )

    def _misordered(self, low: str, high: str) -> Iterator[str]:
        if getattr(self, low) > getattr(self, high):
            yield (
                f"model.mamba.{low} = {getattr(self, low)} must not exceed "
                f"model.mamba.{high} = {getattr(self, high)}"
            )
