"""Makers' peak figures for common devices: dense, without sparsity, at boost clocks."""

import re
from typing import NamedTuple


class Peaks(NamedTuple):
    model: str
    pattern: str
    gb_per_s: float
    # TFLOP/s. A 32-bit product runs as TF32 only where the program allows it.
    fp32: float
    tf32: float | None
    fp16: float
    fp8: float | None


# The first match wins.
PEAKS = (
    Peaks("V100 PCIe", r"V100-PCIE", 900, 14, None, 112, None),
    Peaks("V100 SXM2, DGXS", r"V100-(SXM2|DGXS)", 900, 15.7, None, 125, None),
    Peaks("T4", r"\bT4\b", 320, 8.1, None, 65, None),
    Peaks("A10", r"\bA10\b", 600, 31.2, 62.5, 125, None),
    Peaks("A100 80 GB PCIe", r"A100.80GB.PCIe", 1935, 19.5, 156, 312, None),
    Peaks("A100 80 GB SXM", r"A100-SXM4-80GB|A100-PG509-210", 2039, 19.5, 156, 312, None),
    Peaks("A100 40 GB", r"A100-(SXM4-40GB|PCIE-40GB|PG509-200)", 1555, 19.5, 156, 312, None),
    Peaks("L4", r"\bL4\b", 300, 30.3, 60, 121, 242),
    Peaks("L40S", r"\bL40S\b", 864, 91.6, 183, 362, 733),
    Peaks("RTX 4090", r"RTX 4090$", 1008, 82.6, 82.6, 165, 330),
    Peaks("H100 PCIe", r"H100 PCIe", 2000, 51, 378, 756, 1513),
    Peaks("H100 SXM", r"H100 (80GB HBM3|SXM)", 3350, 67, 495, 989, 1979),
    Peaks("H200 SXM", r"\bH200$", 4800, 67, 495, 989, 1979),
    Peaks("B200", r"\bB200\b", 7700, 75, 1100, 2250, 4500),
    Peaks("MI210", r"MI210", 1638, 45.3, None, 181, None),
    Peaks("MI300X", r"MI300X", 5300, 163.4, 653.7, 1307, 2615),
    Peaks("MI325X", r"MI325X", 6000, 163.4, 653.7, 1307, 2615),
)


def peaks_of(device_name: str | None) -> Peaks | None:
    """The peaks of the named device; None if it is unknown, or a MIG slice, which has only part of them."""
    name = device_name or ""
    matching = (each for each in PEAKS if re.search(each.pattern, name, re.IGNORECASE))
    return None if "MIG" in name else next(matching, None)


def peak_tflops(peaks: Peaks, dtype: str, width: float | None, on_tensor_cores: bool) -> float | None:
    if width == 4 and "float" in dtype.lower():
        return peaks.tf32 if on_tensor_cores and peaks.tf32 else peaks.fp32
    return peaks.fp16 if width == 2 else peaks.fp8 if width == 1 and "float8" in dtype.lower() else None
