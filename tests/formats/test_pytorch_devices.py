"""Which device a PyTorch trace ran on, and which options it was recorded with."""

import pytest
from support import T0, checks, frame, kernel, launch, load, marker, op, training

MI300X = {
    "name": "AMD Instinct MI300X",
    "computeMajor": 9,
    "computeMinor": 4,
    "numSms": 304,
    "totalGlobalMem": 192 << 30,
}


def allocation(device, kind=6):
    args = {"Device Type": kind, "Device Id": device, "Addr": 64, "Bytes": 512, "Total Allocated": 512}
    return {"ph": "i", "name": "[memory]", "pid": 100, "tid": 1, "ts": T0 + 1, "args": args}


def rocm(agent, models, *more):
    events = [op("aten::mm", 0, 9), launch(1, 2, name="hipLaunchKernel"), kernel("Cijk", 5, 9, 1, device=agent), *more]
    return load(events, deviceProperties=[model | {"id": index} for index, model in enumerate(models)])


@pytest.mark.parametrize(
    ("agent", "models", "more", "name"),
    [
        (9, [MI300X] * 8, [], MI300X["name"]),
        (2, [MI300X], [], MI300X["name"]),
        (2, [MI300X | {"name": ""}], [], MI300X["name"]),
        (2, [MI300X | {"name": "", "numSms": 38}], [], None),
        (1, [MI300X, {"name": "Integrated"}], [allocation(0)], MI300X["name"]),
        (1, [MI300X, {"name": "Integrated"}], [], None),
    ],
)
def test_rocm_devices_are_named_despite_their_numbers(agent, models, more, name):
    assert [(row["device_id"], row["name"]) for row in rocm(agent, models, *more).summary().rows("devices")] == [
        (agent, name)
    ]


def test_rocm_memory_is_on_the_device_that_ran_the_kernels():
    assert [row["device_id"] for row in rocm(5, [MI300X] * 8, allocation(3)).memory().rows("peaks")] == [5]


@pytest.mark.parametrize(
    ("sign", "device"),
    [
        (op("aten::_mps_convolution", 1, 5), "Apple GPU (MPS)"),
        (op("aten::linear_backward", 1, 5), "Apple GPU (MPS)"),
        (allocation(0, kind=13), "Apple GPU (MPS)"),
        (op("aten::cudnn_convolution", 1, 5), None),
    ],
)
def test_an_unrecorded_gpu_is_not_a_cpu_and_reading_from_it_is_a_wait(sign, device):
    run = load([marker(0, 0, 1000), sign, op("aten::item", 50, 902), op("aten::_local_scalar_dense", 51, 900)])
    assert [row["name"] for row in run.summary().rows("devices")] == [device]
    assert {"no-device", "no-device-time"} & checks(run).keys() == {"no-device-time"}
    assert {row["part"]: row["share"] for row in run.summary().rows("breakdown")}["waiting for the device"] == 0.9


def test_asking_whether_mps_is_there_does_not_use_it():
    run = load([frame("<built-in function _mps_is_available>", 0, 5), op("aten::clamps", 6, 5)])
    assert "no-device" in checks(run)


@pytest.mark.parametrize("option", ["record_shapes", "with_stack", "profile_memory"])
def test_an_option_that_was_on_is_never_advised(option):
    def advice(**header):
        run = load(training(), **header)
        answers = (run.memory(), run.modules(), run.ops(), run.idle(), run.comms())
        return " ".join([*(note for each in answers for note in each.notes), str(run.health().rows("checks"))])

    assert f"{option}=True" in advice()
    assert f"{option}=True" not in advice(**{option: 1})


def test_device_activity_is_not_advised_where_launches_show_that_it_was_on():
    assert "already on" in checks(load([op("aten::mm", 0, 9), launch(1, 2)]))["no-device-time"]["advice"]
