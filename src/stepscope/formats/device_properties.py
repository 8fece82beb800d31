"""The `deviceProperties` list, which PyTorch and Paddle write alike."""

from typing import Any

from stepscope.model.arguments import as_integer
from stepscope.model.trace import Device


def describe_devices(entries: list[Any]) -> list[Device]:
    return [_device(index, dict(entry)) for index, entry in enumerate(entries) if isinstance(entry, dict)]


def _device(index: int, entry: dict[str, Any]) -> Device:
    def first(*keys: str) -> int | None:
        return next((as_integer(entry[key]) for key in keys if key in entry), None)

    major, minor = first("computeMajor", "major"), first("computeMinor", "minor")
    return Device(
        as_integer(entry.pop("id", index)),
        str(entry.pop("name", None) or "") or None,
        as_integer(entry.pop("totalGlobalMem", None)),
        entry,
        capability=None if major is None else f"{major}.{abs(minor or 0)}",
        processors=first("numSms", "smCount", "multiProcessorCount"),
    )
