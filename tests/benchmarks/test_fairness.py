import jax
import jax.numpy as jnp

from benchmarks.case import find_cases
from benchmarks.steps import CARDS
from tests.kernels.support import needs_pallas
from ultrajax_kernels import attention, backends


@needs_pallas
def test_a_peer_is_denied_cudnn_only_where_we_do_without_it():
    cases = find_cases("benchmarks.cases")[0]
    peers = {name: case.peer.arguments for name, case in cases.items() if case.peer}
    held = {name: x for name, x in peers.items() if x.get("attention", "CUDNN") != "CUDNN"}
    assert {"llama124m_sm80", "llama124m_sm75"} <= set(held)
    for name, sizes in held.items():
        q, kv = (
            jax.ShapeDtypeStruct((1, sizes["length"], heads, sizes["head_size"]), jnp.float16)
            for heads in (sizes["heads"], sizes["kv_heads"])
        )
        card = CARDS[name.rpartition("_")[2]]
        with backends.target("gpu", *card), backends.record_choices() as choices:
            jax.eval_shape(lambda *qkv: attention(*qkv), q, kv, kv)
        assert choices == {"attention": "pallas"}, name
