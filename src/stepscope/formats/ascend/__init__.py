"""Huawei Ascend: the timeline that torch_npu's profiler, or msprof alone, writes."""
