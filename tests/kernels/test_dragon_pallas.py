"""Dragon's Pallas kernels without their devices: interpreted, and compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.dragon_support import (
    GATE_OPTIONS,
    errors,
    gate_case,
    layer_case,
    read_case,
    results,
)
from tests.kernels.other_cards import compile_for_card, lower_for_card
from tests.kernels.support import (
    H100,
    compile_for_h100,
    compile_for_tpu,
    lower_for_h100,
    needs_pallas,
    with_gradients,
)
from ultrajax_kernels import backends
from ultrajax_kernels.dragon import dragon_gate, dragon_read, shared_drive

pytestmark = needs_pallas
BF16 = jnp.bfloat16
A100 = ("gpu", "NVIDIA A100", "8.0")
L4 = ("gpu", "NVIDIA L4", "8.9")
V5E = ("tpu", "TPU v5 lite")
BDH25M = (32, 512, 256, 4, 8192)
SHAKESPEARE = (32, 256, 256, 4, 1024)
slow = pytest.mark.slow


def assert_interpreted_right(case, device, capfd):
    with backends.target(*device, interpret=True):
        actual = results(case, "pallas")
    assert errors(actual, results(case, "reference")).max() < 1e-2
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("device", "code", "sizes", "options"),
    [
        (H100, "pope", (1, 150, 64, 1, 128), {"starts": [140], "chunk_size": 128}),
        (V5E, "rope", (2, 300, 128, 2, 512), {"starts": [5, 256, 257], "chunk_size": 256}),
        (V5E, "pope", (1, 300, 128, 1, 768), {}),
        pytest.param(L4, "pope", (1, 128, 256, 1, 256), {"starts": [40]}, marks=slow),
        pytest.param(H100, "rope", (1, 300, 64, 1, 128), {}, marks=slow),
        pytest.param(H100, "rope", (1, 512, 64, 1, 128), {"starts": [384]}, marks=slow),
        pytest.param(H100, "alibi", (2, 1, 64, 1, 128), {"starts": [0]}, marks=slow),
        pytest.param(V5E, "alibi", (2, 1, 256, 2, 256), {"starts": [0]}, marks=slow),
    ],
)
def test_the_interpreted_read_matches_the_reference(device, code, sizes, options, capfd):
    case = read_case(code, sizes, dtype=BF16, threshold=0.1, **options)
    assert_interpreted_right(case, device, capfd)


@pytest.mark.parametrize(
    ("device", "sizes", "options"),
    [
        (H100, (1, 100, 64, 2, 128), GATE_OPTIONS),
        (A100, (1, 100, 64, 1, 128), GATE_OPTIONS),
        (V5E, (3, 100, 128, 2, 1536), GATE_OPTIONS),
        pytest.param(H100, (2, 100, 64, 2, 128), {"shared_read": True}, marks=slow),
        pytest.param(V5E, (2, 100, 256, 2, 256), {"shared_read": True}, marks=slow),
    ],
)
def test_the_interpreted_gate_matches_the_reference(device, sizes, options, capfd):
    assert_interpreted_right(gate_case(sizes, dtype=BF16, **options), device, capfd)


@pytest.mark.parametrize(
    ("device", "code", "sizes"),
    [
        (H100, "rope", (1, 256, 64, 1, 128)),
        (L4, "rope", (1, 128, 64, 1, 256)),
        pytest.param(A100, "rope", (1, 512, 64, 1, 640), marks=slow),
        pytest.param(H100, "alibi", (1, 512, 64, 1, 128), marks=slow),
        pytest.param(H100, "pope", (1, 128, 64, 1, 128), marks=slow),
    ],
)
def test_a_read_and_a_gate_that_share_their_drive_match_the_reference(device, code, sizes, capfd):
    assert_interpreted_right(layer_case(code, sizes), device, capfd)


@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_a_drive_is_shared_only_at_one_threshold(threshold):
    with backends.target(*H100):
        function, *args = layer(BDH25M, threshold=threshold)
        text = str(jax.make_jaxpr(function)(*args))
    assert ("dragon_scores_backward" in text) == (threshold == 0)


def layer(sizes, backend="auto", code="rope", dtype=BF16, threshold=0.0, rate=0.1):
    """Both passes of a layer without its norms, and the types of its arguments."""
    rows, tokens, width, heads, neurons = sizes

    def run(u, encoder, encoder_v, decoder, positions, seeds):
        fractions = np.arange(neurons // 2 if code == "rope" else neurons, dtype=np.int32)
        options = {"dropout_rate": rate, "dropout_seeds": seeds, "thresholds": (threshold, 0)}
        with shared_drive():  # as a decorator, it could not be sent to another process
            read, _ = dragon_read(
                u, encoder, code=code, positions=positions, fractions=fractions, backend=backend
            )
            return dragon_gate(u, read, encoder, encoder_v, decoder, backend=backend, **options)

    encoder = ((heads, width, neurons), jnp.float32)
    types = [((rows, tokens, width), dtype), encoder, encoder]
    types += [((heads, neurons, width), jnp.float32)]
    types += [((rows, tokens), jnp.int32), ((rows, tokens), jnp.uint32)]
    return with_gradients(run), *(jax.ShapeDtypeStruct(*pair) for pair in types)


@pytest.mark.parametrize(
    ("device", "sizes", "dtype", "expected"),
    [
        (H100, BDH25M, BF16, "pallas"),
        (V5E, BDH25M, BF16, "pallas"),
        (H100, SHAKESPEARE, BF16, "pallas"),
        (V5E, SHAKESPEARE, BF16, "pallas"),
        (V5E, (32, 300, 256, 4, 8192), BF16, "xla"),
        (V5E, (1, 128, 256, 4, 8192), BF16, "xla"),
        (H100, BDH25M, jnp.float32, "xla"),
        (H100, (32, 1, 256, 4, 8192), BF16, "xla"),
        (H100, (32, 512, 384, 4, 8192), BF16, "xla"),
        (H100, (4096, 512, 256, 4, 128), BF16, "xla"),
        (V5E, (32, 512, 256, 4, 8000), BF16, "xla"),
        (L4, BDH25M, BF16, "pallas"),
        (("gpu", "Tesla T4", "7.5"), BDH25M, BF16, "xla"),
    ],
)
def test_auto_takes_the_kernels_only_where_they_fit(device, sizes, dtype, expected):
    with backends.target(*device), backends.record_choices() as choices:
        jax.eval_shape(*layer(sizes, dtype=dtype))
    assert choices == {"dragon": expected}


@pytest.mark.parametrize(("device", "expected"), [(H100, 0), (L4, 0), (A100, 1)])
def test_only_the_large_mma_cards_keep_the_gated_neurons(device, expected):
    u, read = jnp.zeros((1, 256, 64), BF16), jnp.zeros((1, 1, 256, 64), BF16)
    encoder = jnp.zeros((1, 64, 128))
    with backends.target(*device):
        kept = jax.eval_shape(
            lambda *xs: jax.vjp(dragon_gate, *xs)[1], u, read, encoder, encoder, encoder.mT
        )
    assert [x.shape for x in jax.tree.leaves(kept)].count((1, 256, 128)) == expected


def test_the_gpu_kernels_lower_inside_checkpoint_scan_and_shard_map():
    on, args = layer_case("rope", (1, 128, 64, 1, 128))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def stack(u, *others):
        @jax.checkpoint
        def step(u, _):
            reads, gated = on("pallas")(u, *others)
            return reads[:, 0].astype(BF16) + gated, None

        return jax.lax.scan(step, u, length=2)[0]

    assert "dragon_scores_backward" in lower_for_h100(with_gradients(stack), *args).as_text()


@pytest.mark.compiles
def test_the_benchmark_compiles_for_an_h100():
    compiled = compile_for_h100(*layer(BDH25M, "pallas"))
    assert compiled.memory_analysis().temp_size_in_bytes < 5 * 2**30


@pytest.mark.compiles
def test_a_layer_without_dropout_compiles_for_an_h100():
    compiled = compile_for_h100(*layer((4, 256, 256, 4, 1024), "pallas", rate=0))
    assert "dragon_gate_backward" in compiled.as_text()


@slow
@pytest.mark.compiles
@pytest.mark.parametrize("code", ["rope", "pope", "alibi"])
@pytest.mark.parametrize("width", [64, 128, 192, 256])
@pytest.mark.parametrize("tokens", [512, 700])  # with a shared drive, and without
@pytest.mark.parametrize("card", ["h100", "a100", "l4"])
def test_every_width_and_code_fits_the_shared_memory(card, tokens, width, code):
    lowered = lower_for_card(card, *layer((32, tokens, width, 4, 1024), "pallas", code))
    assert "mosaic_gpu" in lowered.as_text()


@slow
@pytest.mark.compiles
@pytest.mark.parametrize("card", ["a100", "l4", "b200", "rtx5090"])
def test_the_benchmark_compiles_for_other_cards(card):
    assert "dragon_gate_backward" in compile_for_card(card, *layer(BDH25M, "pallas"))


@pytest.mark.compiles
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_the_benchmark_compiles_for_tpus(chip):
    compiled = compile_for_tpu(*layer(BDH25M, "pallas"), chip=chip)
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 2**30


@slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("sizes", "chip"),
    [
        (BDH25M, "v5e"),
        (BDH25M, "v6e"),
        (SHAKESPEARE, "v5e"),
        ((4, 2048, 256, 4, 4096), "v5e"),
        ((2, 512, 256, 4, 8192), "v5e"),  # the fewest tokens at which it takes the kernels
    ],
)
def test_on_a_tpu_auto_takes_no_more_memory_than_xla(sizes, chip):
    auto, xla = (compile_for_tpu(*layer(sizes, b), chip=chip) for b in ("auto", "xla"))
    assert auto.memory_analysis().temp_size_in_bytes <= xla.memory_analysis().temp_size_in_bytes
