"""Losses and gradients against TRL's, on the same model and records."""

import copy
import types

import jax
import numpy as np
import pytest

from tests.data.small_tokenizers import byte_level
from tests.inference.theirs import shaken, torch, transformers
from tests.support import assert_trees_close
from tests.training.tasks.cases import (
    GRPO,
    PAIRS,
    RECORDS,
    ROWS,
    brevity,
    first_batch,
    first_inputs,
    letters,
    opened,
    written,
)
from ultrajax import load_config, load_run
from ultrajax.inference.huggingface import import_model

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.transformers

SIZES = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
# No pad id: PyTorch would give that embedding no gradient.
IDS = dict(vocab_size=257, bos_token_id=None, eos_token_id=256, pad_token_id=None)


class Models:
    """A policy and a reference in both libraries."""

    def __init__(self, folder):
        self.folder = folder
        self.reference = shaken("llama", **SIZES, **IDS)
        self.reference.lm_head.weight.data[256] *= 8  # so that some completions end early
        self.policy = copy.deepcopy(self.reference)
        for parameter in self.policy.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        self.first, self.params = self.ours(self.reference), self.ours(self.policy)
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "0" / "tokenizer.json"),
            eos_token="<end>",
            pad_token="<end>",
        )

    def ours(self, model):
        """Its weights under our names, by way of an import."""
        files = self.folder / str(len([*self.folder.glob("*.run")]))
        model.save_pretrained(files)
        byte_level(files, ["<end>"])
        import_model(files, f"{files}.run")
        return jax.device_get(load_run(f"{files}.run").params)

    def started(self, task, records=None, **training):
        path = written(self.folder, records or RECORDS[task["type"]])
        training |= {"task": task, "block_size": 32, "batch_size": ROWS, "max_iters": 1}
        layer = {
            "dataset": {"type": "custom", "path": path, "train_split_ratio": 1.0},
            "training": training | {"init_checkpoint_path": str(self.folder / "0.run")},
            "optimizer": {"learning_rate": 1.0},
            "logging": {"output_dir": str(self.folder / "unused")},
        }
        program, data = opened(load_config(layer))
        state = program.init_state(jax.device_put(self.first))
        return program, data, state._replace(params=jax.device_put(self.params))

    def assert_agrees(self, ours, model, loss):
        loss.backward()
        for parameter in model.parameters():
            parameter.data, parameter.grad = parameter.grad, None
        np.testing.assert_allclose(ours[0], loss.item(), rtol=1e-4, atol=1e-6)
        assert_trees_close(ours[1], self.ours(model), 1e-4)

    @property
    def settings(self):
        plain = dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")
        return dict(output_dir=self.folder / "trl", per_device_train_batch_size=ROWS, **plain)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "simpo"])
def test_dpo(models, loss):
    records = PAIRS[:ROWS]
    program, data, state = models.started({"type": "dpo", "loss": loss, "beta": 0.3}, records)
    ours = program.gradients(state, first_inputs(program, data, state))

    model = copy.deepcopy(models.policy)
    trainer = trl.DPOTrainer(
        model if loss != "simpo" else copy.deepcopy(model),
        copy.deepcopy(models.reference),
        trl.DPOConfig(loss_type=loss.replace("simpo", "ipo"), beta=0.3, **models.settings),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=models.tokenizer,
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    if loss != "simpo":
        return models.assert_agrees(ours, model, trainer.compute_loss(model, batch))
    cpo = pytest.importorskip("trl.experimental.cpo").CPOTrainer
    labels = batch["input_ids"].where(batch["completion_mask"] > 0, -100)
    means = cpo.get_batch_logps(model(batch["input_ids"]).logits, labels, average_log_prob=True)
    keys = dict(alpha=0.0, loss_type="simpo", simpo_gamma=0.5, beta=0.3, label_smoothing=0.0)
    simpo = types.SimpleNamespace(accelerator=trainer.accelerator, **keys)
    return models.assert_agrees(ours, model, cpo.cpo_loss(simpo, *means.chunk(2))[0].mean())


@pytest.mark.parametrize(
    ("loss", "kl", "temperature"), [("grpo", 0.2, 1.0), ("dapo", 0.0, 0.8), ("dr_grpo", 0.2, 1.3)]
)
def test_grpo(models, loss, kl, temperature):
    weights = {"reward_weights": [1.0, 0.5], "temperature": temperature}
    program, data, state = models.started(GRPO | {"loss": loss, "kl": kl} | weights)
    inputs = first_inputs(program, data, state)
    ours = program.gradients(state, inputs)

    model, rows = copy.deepcopy(models.policy), jax.device_get(inputs.batch)
    completions = [
        ids[own > 0].tolist() for ids, own in zip(rows.targets, rows.weights, strict=True)
    ]
    assert len({*map(len, completions)}) > 1, "the losses differ only for unequal lengths"
    size = GRPO["group_size"]
    records = [prompt.record for prompt in first_batch(program, data) for _ in range(size)]
    settings = trl.GRPOConfig(
        loss_type=loss,
        num_generations=size,
        max_completion_length=GRPO["max_completion_tokens"],
        scale_rewards="none" if loss == "dr_grpo" else "group",
        **weights,
        **models.settings,
    )
    trainer = trl.GRPOTrainer(
        model,
        [letters, lambda completion_ids, **_: brevity(completion_ids)],
        settings,
        datasets.Dataset.from_list(records),
        processing_class=models.tokenizer,
    )
    # TRL would load its reference from the Hub, and draw other completions.
    trainer.beta, trainer.ref_model = kl, copy.deepcopy(model)
    trainer.ref_model.load_state_dict(models.reference.state_dict())
    trainer._generate_single_turn = lambda *_, **__: (completions, None, None)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    batch = trainer._generate_and_score_completions(records)
    models.assert_agrees(ours, model, trainer.compute_loss(model, batch))


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_distill(models, temperature):
    task = {"type": "distill", "teacher": str(models.folder / "0.run"), "temperature": temperature}
    program, data, state = models.started(task)
    inputs = first_inputs(program, data, state)

    model = copy.deepcopy(models.policy)
    ids, targets = (torch.tensor(np.array(x), dtype=torch.long) for x in inputs.batch[:2])
    divergence = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss(
        model(ids).logits, models.reference(ids).logits.detach(), targets, 0.0, temperature
    )
    models.assert_agrees(program.gradients(state, inputs), model, temperature**2 * divergence)
