"""GPT-2."""

from ultrajax.config.huggingface.family import Family, Key, Rule
from ultrajax.config.huggingface.rows import ANY_STACK, HEAD, SAME, Row, linear, norm, under

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    keys=(
        Key("vocab_size", "vocab_size", 50257),
        Key("n_positions", "max_positions", 1024),
        Key("n_embd", "n_embd", 768),
        Key("n_layer", "n_layer", 12),
        Key("n_head", "n_head", 12),
        Key("n_inner", "intermediate_size", None),
        Key(
            "activation_function",
            "activation",
            "gelu_new",
            dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")
            | {"gelu": "gelu", "relu": "relu"},
        ),
        Key("layer_norm_epsilon", "norm_eps", 1e-5),
        Key("tie_word_embeddings", "tie_word_embeddings", True),
        Key("resid_pdrop", "dropout", 0.1),
        Key("attn_pdrop", "attention_dropout", 0.1),
    ),
    implied={"architecture": "transformer", "norm": "layer", "position": "learned", "bias": True},
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    rules=(Rule(lambda _: {}, lambda ours: {"embd_pdrop": ours["dropout"]}),),
    tensors=(
        Row("transformer.wte.weight", ("embedding",)),
        Row("transformer.wpe.weight", ("position_table",)),
        *under(
            "transformer.h.{}.",
            ANY_STACK,
            *norm("ln_1", "attention_norm"),
            *linear(
                "attn.c_attn", "attention.query", "attention.key", "attention.value", form=SAME
            ),
            *linear("attn.c_proj", "attention.output", form=SAME),
            *norm("ln_2", "feed_forward_norm"),
            *linear("mlp.c_fc", "feed_forward.up", form=SAME),
            *linear("mlp.c_proj", "feed_forward.down", form=SAME),
        ),
        *norm("transformer.ln_f", "final_norm"),
        Row(HEAD, ("output",)),
    ),
)
