import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.inference.files import exported, imported
from tests.models.dragon_definition import quantised
from tests.models.dragon_options import BLOCKS, DYNAMIC_MHC, quant
from tests.models.families import DRAGON
from tests.support import (
    VOCAB,
    assert_trees_close,
    forward,
    random_model,
    random_tokens,
    text_layer,
    tiny_config,
)
from ultrajax import InputError, load_run, train
from ultrajax.inference.huggingface import export_model, import_model
from ultrajax.models.blueprint import Blueprint

# Ten neurons in a head and a width of four leave a byte partly empty.
SMALL = DRAGON | {"n_layer": 1, "n_embd": 4, "mlp_internal_dim_multiplier": 5, "block_size": None}
FORMATS = {"encoder": "int8", "encoder_v": "ternary158", "decoder": "sign1"}
PACKED = SMALL | quant(encoder_mode="sign1")


@pytest.fixture(scope="module")
def model():
    return random_model(PACKED)


def test_a_file_holds_codes_and_scales_whatever_its_type_of_floats(model, tmp_path):
    exported(*model, tmp_path, "bfloat16")
    tensors = load_file(tmp_path / "model.safetensors")
    assert {name: (array.dtype.name, array.shape) for name, array in tensors.items()} == {
        "embed": ("bfloat16", (VOCAB, 4)),
        "lm_head": ("bfloat16", (4, VOCAB)),
        "encoder.codes": ("int8", (2, 4, 10)),
        "encoder_v.codes": ("uint8", (2, 4, 3)),
        "decoder.codes": ("uint8", (20, 1)),
    } | {f"{name}.scale": ("float32", (1,)) for name in FORMATS}
    bits = np.unpackbits(tensors["encoder_v.codes"], axis=-1, bitorder="little").astype(int)
    signs = np.unpackbits(tensors["decoder.codes"], axis=-1, count=4, bitorder="little")
    codes = {
        "encoder": tensors["encoder.codes"],
        "encoder_v": (bits[..., ::2] + 2 * bits[..., 1::2] - 1)[..., :10],
        "decoder": (2.0 * signs - 1).reshape(2, 10, 4),
    }
    for name, form in FORMATS.items():
        expected = quantised(np.asarray(model[1][f"block.{name}"], float), form)
        assert_trees_close(codes[name] * tensors[f"{name}.scale"], expected, 1e-6)


def test_packed_weights_predict_as_the_master_weights_do(model, tmp_path):
    blueprint, params = imported(exported(*model, tmp_path), tmp_path)
    assert len(np.unique(params["block.encoder_v"])) == 3
    call, tokens = forward(blueprint), random_tokens(2, 6)
    assert_trees_close(call(params, tokens)[0], call(model[1], tokens)[0], 1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda codes: np.full_like(codes, 255), "codes and scale of encoder_v"),
        (lambda codes: codes.astype(np.float32), "encoder_v.codes has type F32"),
    ],
)
def test_damaged_codes_are_refused(damage, message, model, tmp_path):
    settings, path = exported(*model, tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"encoder_v.codes": damage(tensors["encoder_v.codes"])}, path)
    with pytest.raises(InputError, match=message):
        imported(settings, tmp_path)


@pytest.mark.parametrize("keys", [BLOCKS, DYNAMIC_MHC, quant(inference_mode="runtime_fake_quant")])
def test_connectors_and_master_weights_come_back_as_they_were(keys, tmp_path):
    blueprint, rng = Blueprint(tiny_config(model=SMALL | keys).model, 128), np.random.default_rng(0)
    params = {k: rng.standard_normal(w.shape, np.float32) for k, w in blueprint.weights.items()}
    back, restored = imported(exported(blueprint, params, tmp_path), tmp_path)
    assert back.config == blueprint.config.model_copy(update={"vocab_size": 128})
    np.testing.assert_equal(restored, params)


@pytest.mark.slow
def test_a_trained_run_scores_the_same_after_export_and_import(tmp_path):
    keys = {"logging.output_dir": str(tmp_path / "run")}
    run = train(tiny_config(keys, model=PACKED | BLOCKS, layer=text_layer(tmp_path))).run_dir
    export_model(run, tmp_path / "model")
    import_model(tmp_path / "model", tmp_path / "back")
    before, after = (load_run(one).evaluate("to be or not") for one in (run, tmp_path / "back"))
    assert after.loss == pytest.approx(before.loss, rel=1e-5)
