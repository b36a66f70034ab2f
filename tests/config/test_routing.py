import pytest

from ultrajax.config import idle_keys, load_config

DRE, MOE = "model.dre.enabled=true", "model.moe.enabled=true"
CAPPED = "model.moe.capacity_factor=1.25"


@pytest.mark.parametrize(
    "override",
    [
        *(f"model.dre.{key}" for key in ("warmup_steps=-1", "every=1", "burst=-1", "force=fast")),
        *(f"model.dre.{key}={value}" for key in ("capacity", "fill") for value in (0, 1.1)),
        *(f"model.dre.threshold_decay={value}" for value in (-0.1, 1)),
        *(f"model.moe.{key}=0" for key in ("num_experts", "top_k", "every", "capacity_factor")),
        *(f"model.moe.{key}_weight=-1" for key in ("load_balance", "z_loss", "importance")),
        "model.moe.intermediate_size=0",
        "model.moe.shared_intermediate_size=-1",
    ],
)
def test_a_value_out_of_range_is_refused(refusal, override):
    assert override.partition("=")[0] in refusal(DRE, MOE, override)


@pytest.mark.parametrize(
    ("setting", "clash"),
    [
        ([DRE], ["model.dre.every=3", "model.n_layer=2"]),
        ([MOE], ["model.moe.every=3", "model.n_layer=2"]),
        ([MOE], ["model.moe.top_k=3", "model.moe.num_experts=2"]),
        ([MOE], ["model.moe.top_k=1", "model.moe.norm_topk_prob=true"]),
        ([MOE], ["model.moe.n_group=3", "model.moe.num_experts=8"]),
        ([MOE], ["model.moe.n_group=2", "model.moe.topk_group=3"]),
        ([MOE, "model.moe.topk_group=2"], ["model.moe.n_group=8", "model.moe.num_experts=8"]),
        ([MOE], ["model.moe.n_group=4", "model.moe.topk_group=1", "model.moe.top_k=3"]),
        ([MOE], ["model.moe.dense_layers=[2]", "model.n_layer=2"]),
        ([MOE, "model.moe.every=2"], ["model.moe.dense_layers=[1]", "model.n_layer=3"]),
        ([], [MOE, "model.bias=true"]),
        ([], ["model.architecture=mamba", DRE]),
        ([], ["model.architecture=mamba", MOE]),
        ([], [DRE, "training.isolate_documents=true"]),
        ([], [DRE, "training.tbptt_chunk_size=4"]),
        ([MOE], [CAPPED, "training.isolate_documents=true"]),
        ([MOE], [CAPPED, "training.tbptt_chunk_size=4"]),
        ([DRE], ["model.dre.warmup_steps=5", "model.kernels.attention=cudnn"]),
        ([MOE], ["model.moe.intermediate_size=7", "parallel.tensor.size=2"]),
        ([MOE], ["model.moe.shared_intermediate_size=7", "parallel.tensor.size=2"]),
    ],
)
def test_a_clash_is_refused_with_both_keys(refusal, setting, clash):
    message = refusal(*setting, *clash)
    assert all(override.partition("=")[0] in message for override in clash), message


def test_one_expert_for_each_token_keeps_its_probability(load):
    assert load(MOE).model.moe.norm_topk_prob
    assert not load(MOE, "model.moe.top_k=1").model.moe.norm_topk_prob


def test_sigmoid_scores_are_balanced_by_a_bias_rather_than_by_losses(load):
    tables = (load(MOE, f"model.moe.scoring={name}").model.moe for name in ("softmax", "sigmoid"))
    found = [(moe.moves_bias, moe.load_balance_weight, moe.z_loss_weight) for moe in tables]
    assert found == [(False, 0.01, 0.001), (True, 0.0001, 0)]


def test_keys_of_a_router_that_is_off_are_idle(load):
    config = load("model.dre.every=9", "model.moe.top_k=3", "model.moe.enabled=false")
    assert sorted(idle_keys(config)) == ["model.dre.every", "model.moe.top_k"]


def test_the_overlays_combine():
    config = load_config("llama124m", "options/dre", "options/moe")
    assert config.model.dre.enabled and config.model.moe.enabled
    assert idle_keys(config) == []
