"""A GPU's dense bf16 FLOP/s, against which MFU is measured."""

import re
import warnings

import torch
from lightning.fabric.utilities.throughput import get_available_flops

from satlab.runtime.hardware import device_name
from satlab.spec.config import Precision

# Lightning matches parts of names, and so takes an RTX A4000 for an A40 and a MIG slice for a
# whole GPU. It is asked only about the names for which its answer is right.
DATA_CENTRE = r"NVIDIA (A100[- ]\w+[- ]\w+|H100 80GB HBM3|H100 PCIe|L4)"
GEFORCE = r"NVIDIA GeForce RTX [34]0\d0( Ti| SUPER)?"
# For these, Lightning's table has the sparse rate, the rate without tensor cores, or another
# chip's. The figures are from NVIDIA's data sheets.
CORRECTED = {
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H200": 989e12,
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA L40": 181e12,
    "NVIDIA L40S": 362e12,
    "NVIDIA A40": 149.7e12,
    "NVIDIA RTX A6000": 154.8e12,
}


def peak_flops(device: torch.device, precision: Precision) -> float | None:
    """None where it is not known, since no MFU is better than a wrong one."""
    if device.type != "cuda" or precision != "bf16-mixed":
        return None
    name = device_name(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a chip that the table lacks
        if re.fullmatch(DATA_CENTRE, name):
            return get_available_flops(device, torch.bfloat16)
        if re.fullmatch(GEFORCE, name) and (plain := get_available_flops(device, torch.float32)):
            return 2 * plain  # the table's bf16 entry leaves out the tensor cores, which double it
    return CORRECTED.get(name)
