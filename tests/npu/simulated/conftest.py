import pytest
import torch

import hal


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return hal.get_backend("npu", strict=True)


@pytest.fixture
def only_on_a2():
    if torch.npu.get_soc_version() not in range(220, 226):
        pytest.skip("its expectations are those of an A2")
