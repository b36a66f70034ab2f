"""Each family's step compiles for each generation of card, within its shared memory."""

import contextlib
import io
import json
import re

import pytest

from tests.commands.test_colab import GUIDE
from tests.kernels.other_cards import GENERATIONS, compile_here, in_process_of, targeting
from tests.kernels.support import needs_pallas
from ultrajax import load_config
from ultrajax.main import main
from ultrajax.parallel.topologies import absent_devices
from ultrajax.training.planning import plan
from ultrajax.training.program import Program
from ultrajax_kernels import backends, comparison, first_use

pytestmark = [needs_pallas, pytest.mark.compiles]

FAMILIES = {
    "colab": ["colab"],
    "llama1b": ["llama1b"],
    "llama8b": [
        "llama8b",
        {
            "parallel": {
                "mode": "single",
                "fsdp": {"enabled": False},
                "data": {"size": 1},
                "tensor": {"size": 1},
            }
        },
    ],
    "gelu": ["llama124m", {"model": {"norm": "layer", "activation": "gelu", "bias": True}}],
    "moe": ["llama124m", "options/moe"],
    "mamba1": ["mamba1"],
    "mamba2": ["mamba2"],
    "mamba3": ["mamba3"],
    "hybrid": ["hybrid", {"model": {"attention_layers": [1]}}],
    "gated_delta": ["gated_delta", {"model": {"layers": [{"mixer": "gated_delta"}, {}]}}],
    "bdh25m": ["bdh25m"],
}
TWO_MIXERS = {"hybrid", "gated_delta"}  # in the others, more layers would repeat the same kernels
QUICK = {("t4", "mamba1"), ("l4", "hybrid")}  # the least shared memory of each form
ON_TURING = {"attention", "rms_norm", "causal_conv", "selective_scan"}
TWO_ROWS = [
    "training.rows_per_step=2",
    "training.batch_size=2",
    "training.gradient_accumulation_steps=1",
]


def planned(card, layers, overrides):
    return plan(load_config(*layers, overrides=overrides), card)


def compile_samples(card):
    """Returns the ops of which the kernels take a sample."""
    taken = set()
    for op in first_use.ops():
        with targeting(card):
            samples = comparison.samples(op)
        for sample in samples:
            with contextlib.suppress(backends.UnsupportedBackend):
                compile_here(card, comparison.results(sample, "pallas"), sample.arguments)
                taken.add(op)
    return taken


@pytest.mark.parametrize(
    ("card", "family"),
    [
        pytest.param(card, family, marks=() if (card, family) in QUICK else pytest.mark.slow)
        for card in GENERATIONS
        for family in FAMILIES
    ],
)
def test_a_step_compiles_with_the_kernels(card, family):
    # Deterministic, so that attention is not left to cuDNN.
    overrides = [
        f"model.n_layer={2 if family in TWO_MIXERS else 1}",
        "training.deterministic=true",
        *TWO_ROWS,
    ]
    report = in_process_of(card, planned, card, FAMILIES[family], overrides)
    assert report["bytes_per_device"] > 0
    assert report["precision"] == ("float16" if card == "t4" else "bfloat16")
    expected = set(report["kernels"]) & ON_TURING if card == "t4" else set(report["kernels"])
    if card in ("a100", "b200"):  # cuBLAS is the faster there
        expected -= {"swiglu", "mlp"}
    assert {op: report["kernels"][op] for op in expected} == dict.fromkeys(expected, "pallas")


def compiled_mamba(card):
    config = load_config("mamba2", overrides=["model.n_layer=1", *TWO_ROWS])
    topology = absent_devices(card)
    with topology.targeted():
        program = Program(config, vocab_size=256, train_tokens=10**9, devices=topology.devices)
        return program.compile_step().as_text()


@pytest.mark.slow
def test_a_mambas_value_and_gate_stay_two_products():
    products = re.findall(
        r"\(bf16\[\d+,(\d+)\].*cublas", in_process_of("h100", compiled_mamba, "h100")
    )
    assert products.count("1536") >= 2 and "3072" not in products


@pytest.mark.slow
@pytest.mark.parametrize("card", GENERATIONS)
def test_the_first_use_check_has_a_sample_that_compiles_for_each_kernel(card):
    taken = in_process_of(card, compile_samples, card)
    expected = set(first_use.ops()) - (set() if card == "h100" else {"float8", "low_rank"})
    assert taken >= (ON_TURING if card == "t4" else expected)


def planned_by_the_command(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", "--topology=t4", *arguments.split()]) == 0
    return json.loads(printed.getvalue())


SMOLLM2 = "n_layer=30 n_embd=576 n_head=9 n_kv_head=3 intermediate_size=1536 vocab_size=49152"


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "--config=colab",
        GUIDE["dummy"],
        GUIDE["c4"],
        "--dataset c4 --vocab_size 50257 --batch_size 16 --gradient_accumulation_steps 4",
        "--config=llama124m --gradient_checkpointing --batch_size 4 "
        "--config.training.rows_per_step=4 --config.training.gradient_accumulation_steps=1 "
        + " ".join(f"--config.model.{key}" for key in SMOLLM2.split()),
    ],
    ids=["preset", "dummy", "c4", "notebook", "tuning"],
)
def test_the_colab_guides_runs_fit_a_t4(arguments):
    report = in_process_of("t4", planned_by_the_command, arguments)
    assert report["fits"] and report["bytes_per_device"] < report["device_bytes"] < 15 * 2**30
