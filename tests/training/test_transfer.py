import logging

import jax
import numpy as np
import pytest

from tests.models import families
from tests.support import VOCAB, saved_arrays, text_layer, tiny_config
from ultrajax import InputError, train
from ultrajax.config.transfer import InitTransferConfig
from ultrajax.data import open_data
from ultrajax.models.blueprint import Blueprint
from ultrajax.runs.launch import find_checkpoint
from ultrajax.training.program import Program
from ultrajax.training.transfer import Transfer, transferred

DRAGON = families.DRAGON | {"normalization": {"affine": True}}
ENCODERS = ["block.encoder", "block.encoder_v"]
NORMS = ["block.norm.gain", "block.norm.bias"]
DECODER = "block.decoder"
CORE = [*ENCODERS, *NORMS, DECODER]
TABLES = ["embedding", "output"]
INTERFACE = {"interface_checkpoint_path": "absent"}
BYTES = {"dataset.tokenizer.type": "byte"}


def mixed(keys, model=DRAGON, change=lambda loaded: None):
    """(result, loaded, reference), of random weights."""
    blueprint, rng = Blueprint(tiny_config(model=model).model, VOCAB), np.random.default_rng(0)
    loaded, reference = (
        {
            name: size * rng.standard_normal(like.shape, np.float32)
            for name, like in blueprint.shapes().items()
        }
        for size in (3, 1)
    )
    change(loaded)
    mix = jax.jit(lambda *both: transferred(InitTransferConfig(**keys), blueprint, *both))
    return jax.device_get(mix(loaded, reference)), loaded, reference


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        ({"backbone_blend_alpha": 1.0}, {}),
        ({"backbone_blend_alpha": 0.0}, dict.fromkeys(CORE, 0)),
        (
            {"backbone_blend_alpha": 0.5, "decoder_blend_alpha": 0.5, "norm_blend_alpha": 0.25},
            dict.fromkeys(ENCODERS, 0.5) | {DECODER: 0.25} | dict.fromkeys(NORMS, 0.125),
        ),
        ({"preserve_fresh_decoder": True, "decoder_blend_alpha": 1.0}, {DECODER: 0}),
        ({"preserve_fresh_norm": True}, dict.fromkeys(NORMS, 0)),
        (INTERFACE | {"preserve_interface_input_embedding": True}, {"embedding": 0}),
        (INTERFACE | {"preserve_interface_output_head": True}, {"output": 0}),
        (INTERFACE | {"interface_output_head_blend_alpha": 0.25}, {"output": 0.75}),
        ({"fresh_top_layers": 1}, dict.fromkeys(ENCODERS, np.float32([[[1]], [[0]]]))),
        ({"fresh_top_layers": 5}, dict.fromkeys(ENCODERS, 0)),
    ],
)
def test_the_checkpoints_share_of_each_weight(keys, shares):
    result, loaded, reference = mixed(keys)
    assert result.keys() == {*CORE, *TABLES}
    for name, values in result.items():
        share = shares.get(name, 1)
        rounding = 0 if np.isin(share, (0, 1)).all() else 1e-6
        expected = share * loaded[name] + (1 - share) * reference[name]
        np.testing.assert_allclose(values, expected, 0, rounding, err_msg=name)


def test_sizes_are_matched_before_the_blend_unless_a_tensor_has_none():
    def spoil(loaded):
        loaded["block.norm.bias"][:] = 1e-9
        loaded["block.norm.gain"][0] = np.inf

    keys = {"match_fresh_rms": True, "backbone_blend_alpha": 0.5}
    result, loaded, reference = mixed(keys, change=spoil)
    for name in CORE:
        ratio = np.linalg.norm(reference[name]) / np.linalg.norm(loaded[name])
        expected = (loaded[name] * (1 if name in NORMS else ratio) + reference[name]) / 2
        np.testing.assert_allclose(result[name], expected, 0, 1e-6, err_msg=name)
    np.testing.assert_array_equal(result["output"], loaded["output"])


def test_top_layers_and_decoders_of_a_stack():
    keys = {"fresh_top_layers": 1, "preserve_fresh_decoder": True}
    result, loaded, reference = mixed(
        keys, families.HYBRID | {"n_layer": 3}
    )  # Mamba, attention, Mamba
    for name, expected in loaded.items():
        if name.startswith("blocks.mamba."):
            expected[1] = reference[name][1]
        if name.endswith((".output.kernel", ".down.kernel")):
            expected = reference[name]
        np.testing.assert_array_equal(result[name], expected, name)


def config_in(folder, name, overrides=None):
    keys = {
        "logging.output_dir": str(folder / name),
        "training.max_iters": 3,
        "training.checkpoint_interval_iters": 1,
        "training.keep_checkpoints": 3,
    }
    return tiny_config(keys | (overrides or {}), model=DRAGON, layer=text_layer(folder))


def weights_of(run, step=None):
    arrays = saved_arrays(run, step)
    return {name: arrays[f"params/{name}"] for name in CORE + TABLES}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train(config_in(tmp_path_factory.mktemp("source"), "run")).run_dir


def from_source(source, **keys):
    return {"training.init_checkpoint_path": str(source), "training.init_transfer": keys}


def starting_weights(folder, source, overrides):
    """(transferred, new)."""
    config = config_in(folder, "run", overrides)
    data = open_data(config)
    program = Program(config, vocab_size=data.vocab_size, train_tokens=data.epoch_tokens)
    weights = Transfer(program, find_checkpoint(source), data.tokenizer).weights()
    return jax.device_get((program.init_state(weights).params, program.init_state().params))


@pytest.mark.parametrize(
    "mesh",
    [{}, {"parallel": {"data": {"size": 2}, "tensor": {"size": 2}, "fsdp": {"enabled": True}}}],
)
def test_a_new_vocabulary_loads_the_core_and_keeps_the_new_tables(source, tmp_path, mesh):
    keys = from_source(source, new_vocabulary=True, decoder_blend_alpha=0.5)
    start, new = starting_weights(tmp_path, source, keys | BYTES | mesh)
    expected = weights_of(source) | {name: new[name] for name in TABLES}
    expected[DECODER] = (expected[DECODER] + new[DECODER]) / 2
    np.testing.assert_equal(start, expected)


def test_an_interface_checkpoint_is_the_reference(source, tmp_path, caplog):
    keys = from_source(
        source,
        interface_checkpoint_path=str(source),
        interface_checkpoint_epoch=1,
        preserve_interface_input_embedding=True,
        fresh_top_layers=2,
    )
    with caplog.at_level(logging.INFO):
        start, _ = starting_weights(tmp_path, source, keys)
    early = {name: weights_of(source, 1)[name] for name in ["embedding", *ENCODERS]}
    np.testing.assert_equal(start, weights_of(source) | early)
    assert "the last 2 heads" in caplog.text


def test_weights_that_the_new_model_has_no_place_for_are_named(source, tmp_path, caplog):
    start, _ = starting_weights(
        tmp_path, source, from_source(source) | {"model.normalization.affine": False}
    )
    np.testing.assert_equal(start[DECODER], weights_of(source)[DECODER])
    assert "no place for its block.norm.bias, block.norm.gain." in caplog.text


def test_launch_errors_leave_no_run(source, tmp_path):
    interface = {"interface_checkpoint_path": str(source)}
    faults = {
        "new_vocabulary = true": from_source(source) | BYTES,
        "preserve_interface_output_head.*another tokenizer": BYTES
        | from_source(source, **interface, preserve_interface_output_head=True),
        "interface_checkpoint_path": from_source(source, **interface, interface_checkpoint_epoch=9),
    }
    for cause, keys in faults.items():
        with pytest.raises(InputError, match=cause):
            train(config_in(tmp_path, "run", keys))
        assert not (tmp_path / "run").exists()


def test_scale_zero_freezes_the_backbone_for_exactly_that_many_steps(source, tmp_path):
    """Also in a resume that names no init keys."""
    keys = from_source(
        source, backbone_grad_scale=0.0, backbone_grad_scale_steps=2, preserve_fresh_norm=True
    )
    run = train(config_in(tmp_path, "run", keys | {"training.stop_at_step": 1})).run_dir
    resume = {"training.launch_mode": "resume_exact_run", "training.resume_run_dir": str(run)}
    train(config_in(tmp_path, "run", resume))

    def unchanged(before, after):
        return {name for name in before if np.array_equal(before[name], after[name])}

    steps = [weights_of(source), *(weights_of(run, step) for step in (1, 2, 3))]
    frozen = {*ENCODERS, DECODER}
    assert list(map(unchanged, steps, steps[1:])) == [frozen, frozen, set()]
    assert saved_arrays(run, 1)[f"optimizer/adam/mu/{DECODER}"].any()
