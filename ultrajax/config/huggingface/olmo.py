"""OLMo 2 and Olmo 3."""

import dataclasses

from ultrajax.config.huggingface import llama
from ultrajax.config.huggingface.family import Family
from ultrajax.config.huggingface.rope import rope
from ultrajax.config.huggingface.rows import decoder, norm
from ultrajax.config.huggingface.windows import local_and_global

OLMO2 = Family(
    "olmo2",
    "Olmo2ForCausalLM",
    keys=(*llama.sizes(vocab=50304, hidden=11008, context=2048, eps=1e-5), llama.SWIGLU),
    implied={"architecture": "transformer", "norm_placement": "post", "qk_norm": "all_heads"},
    required={"attention_bias": False},
    rules=(rope(),),
    tensors=decoder(
        *llama.attention(),
        *norm("post_attention_layernorm", "mixer_post_norm"),
        *llama.feed_forward(),
        *norm("post_feedforward_layernorm", "feed_forward_post_norm"),
    ),
)

OLMO3 = dataclasses.replace(
    OLMO2,
    model_type="olmo3",
    class_name="Olmo3ForCausalLM",
    rules=(local_and_global(4, 5e5, "rope_theta", 5e5),),
)
