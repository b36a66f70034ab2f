"""The faults that tools/plant_faults.py plants stay in step with the source."""

import pytest

from tests.sources import ROOT
from tools.plant_faults import FAULTS


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_still_has_its_place_and_its_test(name):
    fault = FAULTS[name]
    assert (ROOT / fault.file).read_text().count(fault.right) == 1
    file, test = fault.test.split("::")
    assert f"def {test}(" in (ROOT / "tests" / file).read_text()
