from benchmarks.case import Peer, step_case
from benchmarks.plan import Measured, compared, measured


def test_a_plan_is_compared_with_the_same_cards_figures_also_those_of_a_peer():
    cases = {"old": step_case("old", Peer("ours", case="new"))}
    entry = {"case": "old", "ours_ms": 9, "ours_gib": 3, "peer_ms": 10, "peer_gib": 2}
    entries = [entry | {"device": "NVIDIA H200", "peer_measured": True}]
    assert measured(entries, cases, "h100") == {}
    assert measured(entries, cases, "h200") == {"old": (9, 3), "new": (10, 2)}
    report = {"bytes_per_device": 2**31, "estimate": {"step_seconds": 0.011}}
    assert compared(report, Measured(10, 2)) == ("2.00 / 2.00 | +0% | 11.0 / 10.0 | +10%", True)
    assert not compared(report, Measured(14, 2))[1]
    assert not compared(report, Measured(10, 2.2))[1]
