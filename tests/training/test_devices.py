"""What a run says of its devices. The GPUs are stand-ins: device files, and JAX's list of devices."""

import json
import logging
import types

import jax
import numpy as np
import pytest

from tests.support import demo, make_dataset
from tests.support.training import train
from trackway import TrackwayError
from train.distributed import devices, hosts


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a host with `gpus`, whose processes each have `used` of them, or else the CPU."""

    def set_up(gpus, used=(0,), platforms="", visible=None, elsewhere=0, index=0):
        for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{n}" for n in range(gpus))):
            (tmp_path / name).touch()
        monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        every = [
            types.SimpleNamespace(process_index=process, platform=platform, device_kind=kind)
            for process, count in enumerate(used)
            for platform, kind in [("gpu", "NVIDIA H100")] * count or [("cpu", "cpu")]
        ]
        stand_in = types.SimpleNamespace(
            devices=lambda: every,
            local_devices=lambda: [device for device in every if device.process_index == index],
            process_index=lambda: index,
            config=types.SimpleNamespace(values={"jax_platforms": platforms}),
        )
        monkeypatch.setattr(devices, "jax", stand_in)

        def gather(own):
            others = [[own[0] + 1, gpus, 1]] * elsewhere
            return np.array(
                [own if n == index else [*own[:2], c] for n, c in enumerate(used)] + others
            )

        monkeypatch.setattr(hosts, "gather", gather)

    return set_up


def test_a_run_logs_and_records_its_devices_after_a_start_that_did_not(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trackway")
    datasets, starts = {"d": make_dataset(tmp_path / "d", [demo(40)])}, tmp_path / "run/starts.json"
    train(starts.parent, datasets, steps=1)
    starts.write_text('{"starts": [{"step": 0}]}')
    train(starts.parent, datasets, steps=1)
    count = jax.device_count()
    assert caplog.text.count(f"Devices: {count} x cpu (cpu) in process 0.") == 2
    old, new = json.loads(starts.read_text())["starts"]
    assert old == {"step": 0}
    assert new["devices"] == [{"process": 0, "platform": "cpu", "kind": "cpu", "count": count}]


def test_a_run_warns_of_a_gpu_that_it_does_not_use(machine, tmp_path, monkeypatch, caplog):
    datasets = {"d": make_dataset(tmp_path / "d", [demo(40)])}
    gather = hosts.gather
    machine(1)
    monkeypatch.setattr(hosts, "gather", gather)
    train(tmp_path / "run", datasets, steps=1)
    assert "has an NVIDIA GPU, but JAX is training on the CPU" in caplog.text


def test_alike_processes_are_described_together(machine):
    machine(8, used=(4, 4, 4, 2))
    assert devices.describe_devices() == (
        "4 x NVIDIA H100 (gpu) in each of processes 0 to 2; 2 x NVIDIA H100 (gpu) in process 3"
    )


@pytest.mark.parametrize("plugin", [None, "jax_cuda12_plugin"])
def test_a_fall_back_to_the_cpu_is_warned_of_with_its_remedy(machine, monkeypatch, caplog, plugin):
    machine(2)
    monkeypatch.setattr(devices, "is_installed", lambda name: name == plugin)
    devices.warn_of_unused_gpus()
    (message,) = caplog.messages
    assert "has 2 NVIDIA GPUs, but JAX is training on the CPU" in message
    assert ("[cuda13]" in message) == (plugin is None)
    assert ("cuda12 plugin is installed, but did not start" in message) == bool(plugin)


def test_a_gpu_with_no_device_file_is_found_by_nvidia_smi(machine, tmp_path, caplog):
    machine(0)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA RTX 4090 (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    devices.warn_of_unused_gpus()
    assert "has an NVIDIA GPU" in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        {"gpus": 0},
        {"gpus": 0, "visible": "0"},
        {"gpus": 2, "platforms": "cpu"},
        {"gpus": 2, "visible": ""},
        {"gpus": 2, "visible": "-1"},
        {"gpus": 8, "used": [8]},
        {"gpus": 8, "used": [1] * 8},
        {"gpus": 8, "used": [2], "visible": "GPU-a1,GPU-b2"},
        {"gpus": 8, "used": [1] * 4, "visible": "0"},
        {"gpus": 8, "used": [1, 1], "index": 1},  # Process 0 warns for this host.
    ],
    ids=str,
)
def test_nothing_is_said_where_no_gpu_is_unused_unasked(machine, caplog, setting):
    machine(**setting)
    devices.warn_of_unused_gpus()
    assert not caplog.messages


def test_idle_gpus_of_a_host_are_warned_of(machine, caplog):
    machine(8, used=[1], visible="0,1,2,3", elsewhere=5)
    devices.warn_of_unused_gpus()
    (message,) = caplog.messages
    assert "uses 1 of the 4 GPUs" in message and "JAX_LOCAL_DEVICE_IDS=0,1,2,3." in message


def test_a_plugin_that_fails_is_an_error_with_its_cause(monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda': the driver is too old")

    monkeypatch.setattr(jax, "devices", fail)
    with pytest.raises(TrackwayError, match=r"driver is too old.*JAX_PLATFORMS=cpu"):
        hosts.joined(None, None, None).__enter__()
