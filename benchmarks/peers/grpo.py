"""TRL's `GRPOTrainer` on transformers' Llama, which also generates. It needs the package trl.

Beyond TRL's defaults it is spared recomputation and float32 weights, both of which slow it.
"""

import itertools
import statistics
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.timing import GIB, Measurement


def odd_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def measure(
    device: str,
    *,
    prompts: int,
    group_size: int,
    prompt_tokens: int,
    completion_tokens: int,
    steps: int = 3,
    **sizes: Any,
) -> Measurement:
    """The median of `steps` steps after the first. `sizes` are those of a `LlamaConfig`."""
    config = LlamaConfig(tie_word_embeddings=True, eos_token_id=0, pad_token_id=0, **sizes)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    words = Tokenizer(
        models.WordLevel({str(n): n for n in range(1, config.vocab_size)} | {"<end>": 0})
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ids = torch.randint(1, config.vocab_size, (prompts, prompt_tokens)).tolist()
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.get_device_module(device).synchronize()
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            per_device_train_batch_size=prompts * group_size // 2,
            gradient_accumulation_steps=2,  # to fit; all completions are still drawn at once
            num_generations=group_size,
            max_completion_length=completion_tokens,
            max_steps=steps + 1,
            gradient_checkpointing=False,
            bf16=device == "cuda",
            use_cpu=device == "cpu",
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            odd_share,
            settings,
            Dataset.from_list([{"prompt": " ".join(map(str, row))} for row in ids]),
            processing_class=PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="<end>", pad_token="<end>"
            ),
            callbacks=[Clock()],
        )
        start = time.perf_counter()
        trainer.train()
    ms = 1e3 * statistics.median(after - before for before, after in itertools.pairwise(ends))
    gib = torch.cuda.max_memory_allocated() / GIB if device == "cuda" else None
    return Measurement(ms, gib, ends[0] - start)
