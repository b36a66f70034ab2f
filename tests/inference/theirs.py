"""transformers' side of the comparisons. A test file that imports this is skipped without it."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def shaken(model_type, auto_class=transformers.AutoModelForCausalLM, **keys):
    """A random model in which no gain is 1, no bias 0 and no weight negligible."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(keys))  # it edits them
    model = auto_class.from_config(config)
    biases = [one for name, one in model.named_buffers() if name.endswith("correction_bias")]
    for parameter in (*model.parameters(), *biases):
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def greedy(model, tokenizer, prompt, count):
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(output[0], skip_special_tokens=True)
