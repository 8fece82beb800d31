"""AMD's data-centre GPUs, by what HIP reports of them when it reports no name."""

# By architecture, compute units and GiB of memory. Each die of an MI250 is a device, with the figures of an MI210.
_MODELS = {
    ("9.0", 120, 32): "MI100",
    ("9.0", 104, 64): "MI210 or MI250",
    ("9.0", 110, 64): "MI250X",
    ("9.4", 304, 192): "MI300X",
    ("9.4", 304, 256): "MI325X",
    ("9.5", 256, 288): "MI350 series",
}


def model_of(capability: str | None, compute_units: int | None, memory_bytes: int | None) -> str | None:
    model = _MODELS.get((capability or "", compute_units or 0, round((memory_bytes or 0) / 2**30)))
    return model and f"AMD Instinct {model}"
