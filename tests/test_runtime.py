import os

import pytest

from ultrajax import runtime

LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


@pytest.mark.parametrize(
    ("answers", "limit"), [({"SC_PHYS_PAGES": 2**25, "SC_PAGE_SIZE": 4096}, "128"), (None, "64")]
)
def test_a_save_may_pin_the_hosts_memory_if_the_system_tells_its_size(monkeypatch, answers, limit):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "PJRT" not in k})
    if answers:
        monkeypatch.setattr(os, "sysconf", answers.get)
    else:
        monkeypatch.delattr(os, "sysconf")
    runtime.configure()
    assert os.environ[LIMIT] == limit
