"""The Mosaic GPU attention, interpreted and compiled."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import support
from tests.kernels.other_cards import GENERATIONS, compile_for_card, lower_for_card, targeting
from tests.kernels.support import assert_same, needs_pallas, normal, with_gradients
from tests.kernels.test_attention import assert_matches_reference, inputs, options, using
from ultrajax_kernels import backends
from ultrajax_kernels.attention import ranking, rotary_attention, self_attention
from ultrajax_kernels.attention.call import Call
from ultrajax_kernels.attention.rotary import cos_sin_of

pytestmark = needs_pallas
BF16 = jnp.bfloat16
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def dtype_of(card):
    return jnp.float16 if card == "t4" else BF16


def one_row(queries, keys, width, names, dtype=BF16):
    """Two query heads on one key-value head, since the interpreter is slow."""
    q, k, v = inputs(queries, keys, dtype, width)
    given = options(names, queries, keys)
    given = {name: value[:1] if np.ndim(value) else value for name, value in given.items()}
    return (q[:1, :, :2], k[:1, :, :1], v[:1, :, :1]), given


@pytest.fixture
def one_multiprocessor(monkeypatch):
    """The interpreter takes the registers of two Hopper blocks for the same, and reports a race."""
    real = backends.current_card
    smaller = lambda: dataclasses.replace(real(), multiprocessors=1)  # noqa: E731
    monkeypatch.setattr(backends, "current_card", smaller)


@pytest.mark.slow
def test_two_blocks_share_their_copies_of_a_head_of_keys():
    qkv, given = one_row(130, 130, 128, "segments")
    with support.interpreting_gpu("h100"):
        assert_matches_reference(using("pallas"), qkv, 1e-2, **given)


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize(
    ("card", "queries", "keys", "width", "names"),
    [
        ("h100", 100, 150, 64, "segments dropout scale"),
        ("h100", 130, 130, 128, "window"),
        slow("h100", 256, 256, 64, ""),
        slow("h100", 64, 64, 128, "blind"),
        slow("h100", 100, 100, 256, "segments"),
        slow("a100", 100, 150, 72, "segments dropout scale"),
        slow("l4", 130, 130, 192, "window"),
        slow("t4", 100, 150, 64, "segments dropout"),
    ],
)
def test_the_kernels_match_the_reference(card, queries, keys, width, names):
    qkv, given = one_row(queries, keys, width, names, dtype_of(card))
    with support.interpreting_gpu(card):
        assert_matches_reference(using("pallas"), qkv, 1e-2, **given)


def joint(backend, cos_sin, **given):
    def op(qkv, *scales):
        chosen = dict(kv_heads=1, cos_sin=cos_sin, norm_scales=scales or None, backend=backend)
        return self_attention(qkv, **chosen, **given)

    return op


@pytest.mark.parametrize(
    ("card", "heads", "rotated", "normed"),
    [("a100", 1, 16, True), slow("t4", 2, 32, False), slow("a100", 1, 0, False)],
)
def test_the_joint_form_matches_the_reference(card, heads, rotated, normed):
    qkv = normal(0, 1, 100, heads + 2, 32, dtype=dtype_of(card))
    scales = [1 + normal(seed, 32) / 4 for seed in (1, 2) if normed]
    cos_sin = cos_sin_of(normal(3, 1, 100, rotated // 2)) if rotated else None
    with support.interpreting_gpu(card):
        sides = (joint(backend, cos_sin) for backend in ("pallas", "reference"))
        assert_same(*sides, qkv, *scales, tolerance=1e-2)


def test_the_rotation_in_place_can_be_recomputed_in_a_scan():
    layer = jax.checkpoint(joint("pallas", np.ones((1, 128, 32), np.float32)))

    def layers(qkv):
        return jax.lax.scan(lambda x, _: (x + layer(2 * x), None), qkv, length=2)[0]

    qkv = jax.ShapeDtypeStruct((1, 128, 3, 32), BF16)
    assert "attention_rotary" in lower_for_card("a100", with_gradients(layers), qkv).as_text()


def projected(backend, cos_sin, **given):
    return lambda x, weights: rotary_attention(x, weights, cos_sin, backend=backend, **given)


@pytest.mark.parametrize(("head_width", "heads"), [(128, 1), slow(64, 2)])
def test_the_fused_rotation_matches_the_reference(head_width, heads):
    x = normal(0, 1, 128, 64, dtype=BF16)
    weights = [normal(seed, 64, heads * head_width) / 8 for seed in (1, 2, 3)]
    cos_sin = cos_sin_of(normal(4, 1, 128, head_width // 2))
    with support.interpreting_gpu():
        assert "rotary_projection" in str(jax.make_jaxpr(projected("pallas", cos_sin))(x, weights))
        sides = (projected(backend, cos_sin) for backend in ("pallas", "reference"))
        assert_same(*sides, x, weights, tolerance=1e-2)


@pytest.mark.parametrize(
    ("target", "backend"),
    [
        (("cpu",), "reference"),
        (("cpu",), "xla"),
        slow(("tpu",), "pallas"),
        slow(support.H100, "pallas"),
    ],
)
def test_changing_one_document_leaves_the_others_untouched(target, backend):
    segments = np.repeat(np.arange(3, dtype=np.int32), [40, 25, 63])[None]
    inside = (segments == 1)[:, :, None, None]
    qkv, _ = one_row(128, 128, 64, "")
    changed = [np.where(inside, -2 * np.asarray(x), x).astype(BF16) for x in qkv]
    with backends.target(*target, interpret=True):
        run = jax.jit(with_gradients(using(backend, q_segments=segments, k_segments=segments)))
        results = [jax.tree.leaves(jax.device_get(run(*given))) for given in (qkv, changed)]
    for before, after in zip(*results, strict=True):
        assert np.array_equal(before[segments != 1], after[segments != 1])
        assert not np.array_equal(before, after)


@pytest.mark.parametrize(
    ("length", "width", "given", "expected"),
    [
        (1024, 64, {}, "pallas"),
        (16384, 128, {"deterministic": True}, "pallas"),
        (1024, 512, {}, "xla"),
        (1, 64, {}, "xla"),
    ],
)
def test_what_auto_takes_on_an_h100(length, width, given, expected):
    q = jax.ShapeDtypeStruct((2, length, 4, width), BF16)
    with backends.target(*support.H100), backends.record_choices() as choices:
        jax.eval_shape(using("auto", **given), q, q, q)
    assert choices == {"attention": expected}


@pytest.mark.parametrize(
    ("card", "length", "given", "expected"),
    [
        ("h100", 2048, {}, "pallas"),
        ("l4", 2048, {}, "pallas"),
        ("b200", 2048, {}, "cudnn"),
        ("a100", 16384, {}, "cudnn"),
        ("a100", 16384, {"window": 512}, "pallas"),
        (
            "b200",
            16384,
            dict.fromkeys(["q_segments", "k_segments"], np.zeros((1, 16384))),
            "pallas",
        ),
    ],
)
def test_cudnn_comes_first_on_long_rows_without_documents(card, length, given, expected):
    q = jax.ShapeDtypeStruct((1, length, 1, 64), BF16)
    with targeting(card):
        assert ranking.fastest_first(Call.of(q, q, q, **given))[0] == expected


def with_every_option(card, width):
    _, given = one_row(256, 256, width, "segments dropout window")
    qkv = jax.ShapeDtypeStruct((1, 256, 4, width), dtype_of(card))
    scale = jax.ShapeDtypeStruct((width,), jnp.float32)
    op = joint("pallas", np.ones((1, 256, width), np.float32), **given)
    return with_gradients(op), qkv, scale, scale


@pytest.mark.parametrize(
    ("card", "width"),
    [
        ("t4", 128),
        slow("t4", 64),
        *(slow(card, width) for card in ("l4", "h100") for width in (64, 96, 128, 192, 256)),
    ],
)
def test_every_option_at_once_fits_the_shared_memory(card, width):
    assert "attention_dk" in lower_for_card(card, *with_every_option(card, width)).as_text()


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("card", GENERATIONS)
def test_the_kernels_compile_for_every_card(card):
    assert "attention_dkv" in compile_for_card(card, *with_every_option(card, 64))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("rows", "length", "heads", "groups", "width", "packed"),
    [(32, 1024, 12, 12, 64, False), (4, 4096, 32, 8, 128, True)],
)
def test_the_kernels_compile_at_the_benchmark_shapes(rows, length, heads, groups, width, packed):
    support.h100_devices()
    x = jax.ShapeDtypeStruct((rows, length, 768), BF16)
    weights = [jax.ShapeDtypeStruct((768, n * width), BF16) for n in (heads, groups, groups)]
    cos_sin = jax.ShapeDtypeStruct((1, length, width), jnp.float32)
    segments = jax.ShapeDtypeStruct((rows, length), jnp.int32) if packed else None

    def both_passes(x, weights, cos_sin, segments):
        op = projected("auto", cos_sin, q_segments=segments, k_segments=segments)
        return with_gradients(op)(x, weights)

    text = support.compile_for_h100(both_passes, x, weights, cos_sin, segments).as_text()
    for kernel in ("rotary_projection", "attention_forward", "attention_dq", "attention_dkv"):
        assert kernel in text


@pytest.mark.slow
@pytest.mark.compiles
def test_no_kernel_works_in_place_on_a_slice_of_a_scans_stack():
    """XLA would give it an output that does not hold its input."""
    qkv = jax.ShapeDtypeStruct((3, 1, 256, 4, 64), BF16)
    cos_sin = jax.ShapeDtypeStruct((1, 256, 64), jnp.float32)

    def total(qkv, cos_sin):
        def layer(_, own):
            return None, self_attention(own, kv_heads=1, cos_sin=cos_sin, backend="pallas")

        return jnp.square(jax.lax.scan(layer, None, qkv)[1]).sum()

    computations = support.compile_for_h100(jax.grad(total), qkv, cos_sin).as_text().split("\n\n")
    in_place = [text for text in computations if "output_to_operand_aliasing" in text]
    assert in_place
    assert not any(text.startswith("%dynamic-slice-fusion") for text in in_place)


def test_the_scales_gradients_are_summed_over_a_mesh():
    mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    qkv = jax.ShapeDtypeStruct((2, 128, 3, 32), BF16)
    scales = [jax.ShapeDtypeStruct((32,), jnp.float32)] * 2
    op = jax.shard_map(
        joint("pallas", np.ones((1, 128, 32), np.float32)),
        mesh=mesh,
        in_specs=(jax.P("x"), jax.P(), jax.P()),
        out_specs=jax.P("x"),
    )
    with targeting("a100"):
        program = str(jax.make_jaxpr(with_gradients(op))(qkv, *scales))
    assert "psum" in program and "attention_dkv" in program
