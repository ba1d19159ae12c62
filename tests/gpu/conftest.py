import os

import pytest


@pytest.fixture
def lab(lab):
    """Its jobs see one GPU, numbered as NVML numbers it, and NCCL keeps to loopback."""
    lab.env |= {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    return lab
