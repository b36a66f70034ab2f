import pytest

from benchmarks.conversion import TINY, peaks


@pytest.mark.slow
def test_both_conversions_are_measured(tmp_path):
    found = dict(peaks(TINY | {"num_hidden_layers": 2}, 2**15, tmp_path / "model"))
    assert found.keys() == {"import", "export"}
    assert min(found.values()) > 2**25
    sizes = (
        [path.stat().st_size for path in sorted(folder.glob("*.safetensors"))]
        for folder in (tmp_path / "model", tmp_path / "model/exported")
    )
    assert next(sizes) == next(sizes) != []
