import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import support
from tests.kernels.support import assert_same, normal, relative_error, with_gradients
from ultrajax_kernels import backends, cross_entropy, token_losses
from ultrajax_kernels.cross_entropy import chunked, xla
from ultrajax_kernels.cross_entropy.call import Call

VOCAB, PADDED = 90, 192
loss = functools.partial(cross_entropy, vocab_size=VOCAB)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_BYTES", {"cpu": 1, "gpu": 1})  # 128 tokens each


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "expected"),
    [(16_384, 151_936, (4, 4096)), (4096, 151_936, (2, 2048)), (20_480, 128_256, (5, 4096))],
)
def test_chunks_grow_a_little_where_that_makes_them_even(tokens, vocabulary, expected):
    with backends.target("gpu", "NVIDIA H100", "9.0"):
        assert chunked.in_chunks(np.zeros(tokens), 2 * vocabulary).shape == expected


def inputs(dtype=jnp.float32, length=150):
    rng = np.random.default_rng(0)
    weights = (rng.random((2, length)) * (rng.random((2, length)) > 0.2)).astype(np.float32)
    targets = np.where(weights > 0, rng.integers(0, VOCAB, weights.shape), -100).astype(np.int32)
    return normal(1, 2, length, 16, dtype=dtype), normal(2, PADDED, 16) / 4, targets, weights


def by_formula(x, head, targets, weights, vocab_size=VOCAB, cap=None):
    """The tokens' losses, and the gradients of their weighted sum, in float64."""
    x, head = np.asarray(x, np.float64), np.asarray(head.astype(x.dtype), np.float64)
    ids = np.arange(len(head))
    logits, slopes = x @ head.T, 1
    if cap:
        logits, slopes = cap * np.tanh(logits / cap), np.cosh(logits / cap) ** -2
    odds = np.exp(logits) * (ids < vocab_size)
    probabilities, hits = odds / odds.sum(-1, keepdims=True), targets[..., None] == ids
    errors = (probabilities - hits) * weights[..., None] * slopes
    losses = -np.log(np.where(hits, probabilities, 1)).sum(-1)
    return losses, errors @ head, np.einsum("btv,btd->vd", errors, x)


@pytest.mark.parametrize(
    ("backend", "platform", "dtype", "tolerance"),
    [
        ("reference", "cpu", jnp.float32, 1e-6),
        ("xla", "cpu", jnp.float32, 1e-6),
        ("xla", "gpu", jnp.bfloat16, 1e-2),
        ("xla", "gpu", jnp.float16, 1e-3),
    ],
)
def test_loss_and_gradients_follow_the_formula(small_chunks, backend, platform, dtype, tolerance):
    args = inputs(dtype)
    losses, *expected = by_formula(*args)
    function = functools.partial(loss, backend=backend)
    with backends.target(platform):
        value, (dx, dhead) = jax.jit(jax.value_and_grad(function, (0, 1)))(*args)
    assert (value.dtype, dx.dtype, dhead.dtype) == (jnp.float32, dtype, jnp.float32)
    for ours, theirs in zip((value, dx, dhead), ((losses * args[3]).sum(), *expected), strict=True):
        assert relative_error(ours, theirs) < tolerance
    assert not np.any(dhead[VOCAB:])


@pytest.mark.parametrize("cap", [None, 1.5])
def test_token_losses_and_their_gradients_follow_the_formula(small_chunks, cap):
    @jax.jit
    def run(x, head, targets, weights):
        function = functools.partial(token_losses, targets=targets, vocab_size=VOCAB, cap=cap)
        losses, pull_back = jax.vjp(function, x, head)
        return losses, *pull_back(weights)

    for ours, theirs in zip(run(*inputs()), by_formula(*inputs(), cap=cap), strict=True):
        assert relative_error(ours, theirs) < 1e-6


@pytest.mark.parametrize("weight", [1.0, 2.0**-20])
def test_float16_keeps_small_probabilities_under_a_loss_scale(weight):
    """Every other token has a probability near 1e-8, which float16 rounds to zero."""
    x = jnp.ones((1, 4, 2), jnp.float16)
    head = jnp.zeros((64, 2)).at[0, 0].set(1) * 18
    targets, weights = np.zeros((1, 4), np.int32), np.full((1, 4), weight, np.float32)
    scaled = jax.grad(lambda h: 2.0**15 * cross_entropy(x, h, targets, weights, vocab_size=64))
    expected = 2.0**15 * by_formula(x, head, targets, weights, 64)[2]
    assert relative_error(jax.jit(scaled)(head)[1:], expected[1:]) < 1e-3


def test_float16_does_not_overflow_on_a_large_flat_vocabulary():
    x, head = normal(0, 1, 4, 8, dtype=jnp.float16) * 8, normal(1, 70_000, 8) * 1e-3
    targets, weights = np.zeros((1, 4), np.int32), np.full((1, 4), 3, np.float32)
    scaled = jax.grad(
        lambda x, h: 2.0**15 * cross_entropy(x, h, targets, weights, vocab_size=70_000), (0, 1)
    )
    expected = by_formula(x, head, targets, weights, 70_000)[1:]
    for ours, theirs in zip(jax.jit(scaled)(x, head), expected, strict=True):
        assert relative_error(ours, 2.0**15 * theirs) < 2e-3


def test_no_weight_gives_zeros():
    x, head, targets, weights = inputs(jnp.float16, 3)
    results = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, head, targets, 0 * weights)
    assert not any(np.any(result) for result in jax.tree.leaves(results))


def test_inside_checkpoint_and_scan(small_chunks):
    def scanned(x, head, targets, weights):
        step = jax.checkpoint(lambda total, row: (total + loss(row[0], head, *row[1:]), None))
        return jax.lax.scan(step, 0.0, (x, targets, weights))[0]

    assert_same(scanned, functools.partial(loss, backend="reference"), *inputs(), tolerance=1e-6)


def test_only_differentiation_computes_gradients():
    products = [
        str(jax.make_jaxpr(f)(*inputs())).count("dot_general") for f in (loss, jax.grad(loss))
    ]
    assert products == [1, 3]


def test_split_rows_and_vocabulary():
    """Rows over two devices, and the vocabulary over three: the last holds only padding."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("data", "vocab"))
    specs = (jax.P("data"), jax.P("vocab"), jax.P("data"), jax.P("data"))

    def total(x, head, targets, weights, *, backend):
        if backend == "padded":  # as the kernels pad each device's part
            call = Call.flatten(x, head, targets, weights, VOCAB, "vocab").padded(7, 50, 5)
            part = call.sum_over_vocab(xla.loss_share(call))
        elif backend is not None:
            part = loss(x, head, targets, weights, vocab_axis="vocab", backend=backend)
        else:
            losses = token_losses(x, head, targets, vocab_size=VOCAB, vocab_axis="vocab")
            part = (weights * losses).sum()
        return jax.lax.psum(part, "data")

    cases = [(backend, True) for backend in ("xla", "padded", "reference", None)]
    for backend, check_vma in (*cases, ("xla", False)):
        function = functools.partial(total, backend=backend)
        split = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=check_vma
        )
        assert_same(split, functools.partial(loss, backend="reference"), *inputs(), tolerance=1e-6)


@support.needs_pallas
@pytest.mark.parametrize(("check_vma", "expected"), [(True, "xla"), (False, "pallas")])
def test_auto_takes_the_kernel_only_where_shard_map_allows_it(check_vma, expected):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    options = {"in_specs": jax.P("x"), "out_specs": jax.P("x"), "check_vma": check_vma}
    split = jax.shard_map(lambda *arrays: loss(*arrays)[None], mesh=mesh, **options)
    with backends.target(*support.H100), backends.record_choices() as choices:
        jax.eval_shape(split, *inputs(jnp.bfloat16))
    assert choices == {"cross_entropy": expected}


def test_wrong_arguments_are_named():
    x, head, targets, weights = inputs()
    with pytest.raises(ValueError, match="vocab_size"):
        cross_entropy(x, head, targets, weights, vocab_size=PADDED + 1)
    with pytest.raises(ValueError, match="weights"):
        loss(x, head, targets, weights[0])


@pytest.mark.compiles
@pytest.mark.parametrize(
    "compile_for",
    [support.compile_for_h100, pytest.param(support.compile_for_tpu, marks=pytest.mark.slow)],
)
def test_the_compiled_op_never_holds_all_logits(compile_for):
    tokens, vocab = 32768, 50304
    shapes = [((tokens, 768), jnp.bfloat16), ((vocab, 768), jnp.float32)]
    shapes += [((tokens,), jnp.int32), ((tokens,), jnp.float32)]
    function = with_gradients(functools.partial(cross_entropy, vocab_size=50257))
    compiled = compile_for(function, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert compiled.memory_analysis().temp_size_in_bytes < 0.7 * tokens * vocab * 2
