"""The check itself runs in the interpreter here, in a process where a kernel has been broken."""

import json
import logging
import os
import sys
import time
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.support import H100, needs_pallas, normal, relative_error, with_gradients
from ultrajax import load_config, train
from ultrajax_kernels import backends, comparison, first_use, rms_norm, targets
from ultrajax_kernels.first_use import Verdict

pytestmark = needs_pallas
X, GAIN = normal(0, 8, 128, dtype=jnp.bfloat16), normal(1, 128)


def broken_norm(fault):
    from ultrajax_kernels.rms_norm import reference

    def hang(x):
        time.sleep(60)
        return x

    def norm(call):
        normed, stream = reference.rms_norm(call)
        if fault == "aborts":
            os.abort()
        if fault == "hangs":
            normed += jax.pure_callback(hang, call.gain, jax.lax.stop_gradient(call.gain))
        if fault == "wrong":  # in the gradient alone
            normed += (normed - jax.lax.stop_gradient(normed)) / 8
        return normed, stream

    return norm


def check_broken_norm(fault):
    from ultrajax_kernels.rms_norm import gpu

    gpu.rms_norm, comparison.HANG_SECONDS = broken_norm(fault), 0.5 if fault == "hangs" else 60
    comparison.main()


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(first_use.SWITCH, raising=False)
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_failed_elsewhere", {})
    backends._warn_once.cache_clear()


@pytest.fixture
def card(monkeypatch):
    """A card that seems to be here, whose checks are noted and end as `verdict` says."""
    device = types.SimpleNamespace(
        platform="gpu",
        device_kind="NVIDIA L4",
        compute_capability="8.9",
        core_count=58,
        shared_memory_per_block_optin=99 * 1024,
        client=types.SimpleNamespace(platform_version="cuda 13000"),
        checked=[],
        verdict=Verdict("passed", ""),
    )
    monkeypatch.setattr(targets, "default_device", lambda: device)
    monkeypatch.setattr(first_use, "_run", lambda op: device.checked.append(op) or device.verdict)
    return device


def break_norm(monkeypatch, fault):
    """Here the kernel is wrong, and in the checking process it has the `fault`."""
    from ultrajax_kernels.rms_norm import gpu

    program = f"from {__name__} import check_broken_norm; check_broken_norm({fault!r})"
    monkeypatch.setattr(first_use, "_COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr(gpu, "rms_norm", broken_norm("wrong"))
    monkeypatch.setenv(first_use.SWITCH, "always")


def chosen():
    with backends.record_choices() as choices:
        jax.eval_shape(lambda x: rms_norm(x, GAIN, 0.1), X)
    return choices["rms_norm"]


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("wrong", r"gradient.\d of sample \d is off by 1.\de-01"),
        pytest.param("aborts", "ended with -6", marks=pytest.mark.slow),
        pytest.param("hangs", "a kernel hung", marks=pytest.mark.slow),
    ],
)
def test_a_broken_kernel_is_caught_while_tracing_and_the_result_is_right(
    fault, finding, monkeypatch, caplog
):
    break_norm(monkeypatch, fault)
    with backends.target(*H100, interpret=True), caplog.at_level(logging.WARNING):
        ours, true = (
            jax.jit(with_gradients(lambda x, gain, b=b: rms_norm(x, gain, 0.1, backend=b)))(X, GAIN)
            for b in ("auto", "reference")
        )
        with pytest.raises(backends.UnsupportedBackend, match=finding):
            rms_norm(X, GAIN, 0.1, backend="pallas")
    for actual, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(true), strict=True):
        assert relative_error(actual, expected) < 1e-6
    assert caplog.text.count("rms_norm does without its Pallas kernel") == 1
    (record,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("rms_norm-*.json")
    assert json.loads(record.read_text())[0] == "failed"


@pytest.mark.slow
def test_a_run_goes_on_correctly_without_a_wrong_kernel(monkeypatch, tmp_path):
    def trained(name, backend):
        kernels = dict.fromkeys(["attention", "swiglu", "cross_entropy"], "xla")
        layer = {
            "model": {"n_layer": 1, "kernels": kernels | {"rms_norm": backend}},
            "training": {"max_iters": 4, "block_size": 8, "precision": "bfloat16"},
            "generation": {"prompt": None},
            "logging": {"output_dir": str(tmp_path / name)},
        }
        with backends.target(*H100, interpret=True):
            result = train(load_config("quickstart", layer), data=["a b c d e f g h"] * 64)
        return result.loss, (result.run_dir / "training.log").read_text()

    break_norm(monkeypatch, "wrong")
    loss, log = trained("checked", "auto")
    assert "rms_norm does without its Pallas kernel" in log
    assert loss == trained("plain", "xla")[0]
    monkeypatch.setenv(first_use.SWITCH, "never")
    jax.clear_caches()
    assert loss != trained("unchecked", "auto")[0]


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("print(STARTED, flush=True); os.abort()", "failed"),
        ("print(STARTED); raise RuntimeError('ptxas failed')", "failed"),
        ("raise RuntimeError('the card is busy')", "unchecked"),
        ("print(STARTED); raise RuntimeError('RESOURCE_EXHAUSTED: Out of memory')", "unchecked"),
        ("print(STARTED, flush=True); os.kill(os.getpid(), 9)", "unchecked"),
    ],
)
def test_only_the_kernels_own_faults_are_remembered(program, outcome, monkeypatch, tmp_path):
    program = f"import os; STARTED = {first_use.STARTED!r}; {program}"
    monkeypatch.setattr(first_use, "_COMMAND", [sys.executable, "-c", program])
    assert first_use.check("rms_norm").outcome == outcome
    assert len(list(tmp_path.rglob("*.json"))) == (outcome == "failed")


def test_a_verdict_is_remembered_for_its_card_and_software(card, monkeypatch, tmp_path):
    def checks_after_a_restart():
        first_use._verdicts.clear()
        assert (chosen(), chosen()) == ("pallas", "pallas")
        return len(card.checked)

    assert (checks_after_a_restart(), checks_after_a_restart()) == (1, 1)
    next(tmp_path.rglob("*.json")).write_text("[")
    assert checks_after_a_restart() == 2
    card.device_kind = "NVIDIA L40S"
    assert checks_after_a_restart() == 3
    monkeypatch.setattr(first_use, "versions", lambda: {"jax": "another"})
    assert checks_after_a_restart() == 4


def test_verified_and_absent_cards_are_not_checked(card):
    with backends.target("gpu", "Tesla T4", "7.5", absent=True):
        assert first_use.failure("rms_norm") is None
    card.device_kind = "NVIDIA H100 PCIe"
    assert (first_use.failure("rms_norm"), card.checked) == (None, [])
    card.device_kind, card.verdict = "NVIDIA GH200", Verdict("unchecked", "the card is busy")
    assert chosen() == "xla"


def test_what_fails_in_one_process_is_used_by_none(card):
    first_use.agree(lambda own: [own, {"rms_norm": "a kernel hung"}])
    assert card.checked == first_use.ops()
    assert chosen() == "xla"
    assert first_use.failure("rms_norm") == "in process 1, a kernel hung"
    assert first_use.failure("ssd") is None


@pytest.mark.parametrize("op", first_use.ops())
def test_every_op_with_a_gpu_kernel_has_samples(op):
    arrays = jax.tree.leaves([sample.arguments for sample in comparison.samples(op)])
    assert arrays and all(np.isfinite(x.astype(np.float32)).all() for x in arrays)
