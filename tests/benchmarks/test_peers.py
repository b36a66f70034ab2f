import pytest

from benchmarks.case import Peer, find_cases
from benchmarks.cases.gated_delta import QWEN35, THEIR_QWEN35
from benchmarks.worker import Worker
from ultrajax import load_config
from ultrajax.models.blueprint import Blueprint

pytestmark = pytest.mark.transformers  # the CI job of this marker is the one that has PyTorch

SIZES = {
    "attention": dict(q_shape=[1, 16, 2, 8], kv_shape=[1, 16, 1, 8]),
    "decoding": dict(rows=2, prompt=4, steps=2, calls=9, layers=1, vocab_size=64, hidden_size=32)
    | dict(num_attention_heads=2, intermediate_size=64),
    "experts": dict(layers=2, width=32, heads=2, kv_heads=1, head_size=16, hidden=64)
    | dict(vocab_size=64, rows=2, length=16, experts=4, top_k=2),
    "grpo": dict(prompts=2, group_size=2, prompt_tokens=4, completion_tokens=3)
    | dict(vocab_size=64, hidden_size=32, num_attention_heads=2, intermediate_size=64)
    | dict(num_hidden_layers=1),
    "lora": dict(rows=2, length=8, rank=2, layers=1, vocab_size=64, hidden_size=32)
    | dict(num_attention_heads=2, intermediate_size=64),
    "qwen35": dict(layers=4, hidden_size=16, intermediate_size=16, num_attention_heads=4)
    | dict(vocab_size=64, rows=1, length=8, linear_num_key_heads=1, linear_num_value_heads=1),
    "transformer": dict(layers=2, width=32, heads=2, kv_heads=1, head_size=16, hidden=64)
    | dict(vocab_size=64, rows=2, length=16, attention="CUDNN"),
}


@pytest.mark.parametrize(
    "peer", [pytest.param(peer, marks=[pytest.mark.slow] * (peer == "qwen35")) for peer in SIZES]
)
def test_a_peer_runs_in_its_worker(peer, monkeypatch):
    pytest.importorskip("trl" if peer == "grpo" else "torch")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling for a CPU takes a minute
    function = f"benchmarks.peers.{peer}:measure"
    measurement = Worker.peer(Peer(peer, function=function, arguments=SIZES[peer])).measure("cpu")
    assert measurement.ms > 0
    assert measurement.gib is None


@pytest.mark.parametrize(
    ("case", "published"),
    [("gpt2", 124_439_808), ("smol135", 134_515_008), ("qwen06", 596_049_920)],
)
def test_a_peer_has_the_published_number_of_parameters(case, published):
    torch = pytest.importorskip("torch")
    from benchmarks.peers.transformer import Transformer

    sizes = dict(find_cases("benchmarks.cases")[0][case].peer.arguments)
    del sizes["rows"], sizes["attention"]
    with torch.device("meta"):
        model = Transformer(**sizes)
    padding = (-sizes["vocab_size"] % 128) * sizes["width"]
    assert sum(weight.numel() for weight in model.parameters()) - padding == published


def test_the_peers_experts_equal_a_loop_over_them():
    torch = pytest.importorskip("torch")
    from benchmarks.peers.experts import ExpertsBlock

    torch.manual_seed(0)
    block = ExpertsBlock(32, 16, False, heads=2, kv_heads=2, hidden=16, experts=4, top_k=2)
    x = torch.randn(2, 8, 32, requires_grad=True)
    weights, choices = (x @ block.router).softmax(-1).topk(2)
    expected = 0
    for expert in range(4):
        gate, up = (x @ block.gate_up[expert].T).chunk(2, -1)
        share = (weights * (choices == expert)).sum(-1, True) / weights.sum(-1, True)
        expected += share * ((gate * gate.sigmoid() * up) @ block.outward[expert].T)
    wanted = x, block.router, block.gate_up, block.outward
    sides = block.experts(x)[0], expected
    for ours, theirs in zip(
        *(torch.autograd.grad(y.square().sum(), wanted) for y in sides), strict=True
    ):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.slow
def test_both_sides_of_qwen35_have_the_same_number_of_parameters():
    torch = pytest.importorskip("torch")
    from benchmarks.peers.qwen35 import Qwen35

    sizes = {key: size for key, size in THEIR_QWEN35.items() if key not in ("rows", "length")}
    with torch.device("meta"):
        theirs = Qwen35(**sizes)
    ours = load_config("gated_delta", overrides=QWEN35).model
    count = sum(weight.numel() for weight in theirs.parameters())
    assert count == Blueprint(ours, ours.vocab_size).parameter_count


@pytest.mark.slow
def test_the_peers_convolution_equals_pytorchs():
    torch = pytest.importorskip("torch")
    from benchmarks.peers.qwen35 import shifted_convolution

    torch.manual_seed(0)
    x, weight = torch.randn(2, 6, 9), torch.randn(6, 4)
    expected = torch.conv1d(x, weight[:, None], padding=3, groups=6)[..., :9]
    torch.testing.assert_close(shifted_convolution(x, weight), expected * expected.sigmoid())
