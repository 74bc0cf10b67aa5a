"""Where CUDA cannot load, asking for it is an error, and `auto` says what it did."""

import os
import sys

import onnxruntime as ort
import pytest

from logitree_nodes import ModelError
from logitree_nodes.backends import selection
from logitree_nodes.backends.device import Device
from logitree_nodes.backends.onnx import cuda_provider as cuda
from logitree_nodes.backends.onnx import webgpu
from logitree_nodes.backends.onnx.memory import Memory
from logitree_nodes.backends.onnx.session import Session
from logitree_nodes.runtime.card import Card
from tests.support import servers

REQUEST = '{"prompt_ids": [1], "continuation_ids": [5]}'


def score(*arguments):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return servers.logitree("score", "-", *arguments, input=REQUEST, env=hidden)


def test_cuda_is_refused_before_a_model_is_fetched():
    ended = score("--model=nobody/nothing", "--device=cuda")
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.splitlines()[-1].startswith("logitree: cannot run on cuda, since ")


def test_auto_says_what_it_chose(llama):
    ended = score("--model", llama)
    assert ended.returncode == 0 and "Running on the CPU, since " in ended.stderr


def test_a_machine_with_no_gpu_builds_for_one(llama, tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for name, for_kernels in ("cuda", False), ("auto", True):
        servers.logitree("build", llama, "--device", name, "--out", tmp_path / name, env=hidden)
        assert Card.read(tmp_path / name / "logits/1").for_kernels == for_kernels


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "CPU", "cpu:0"])
def test_an_unknown_device(name):
    with pytest.raises(ModelError, match="auto, cpu, cuda, cuda:N, webgpu or webgpu:N"):
        selection.choose_device(name)


def test_the_cpu_package_over_the_gpu_one_is_named(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(cuda, "is_installed", lambda: True)
    with pytest.raises(ModelError, match=r"overwritten onnxruntime-gpu: .*--force-reinstall"):
        selection.choose_device("cuda")


def test_a_gpu_that_loads_and_has_no_kernels_is_not_taken(monkeypatch, caplog):
    def fail(_):
        raise RuntimeError(
            "[ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Expand "
            "node. Status Message: CUDA error cudaErrorNoKernelImageForDevice:no kernel image"
        )

    for name, result in ("load", None), ("missing_library", None), ("is_installed", True):
        monkeypatch.setattr(cuda, name, lambda result=result: result)
    monkeypatch.setattr(Memory, "prove", fail)
    assert selection.choose_device("auto").kind == "cpu" and not selection.means_gpu("auto")
    assert "Running on the CPU, since" in caplog.text and "no kernel image" in caplog.text
    with pytest.raises(ModelError, match=r"cannot run on cuda, since .*no kernel image"):
        selection.choose_device("cuda")


def test_webgpu_without_its_package_or_a_driver(llama, monkeypatch):
    hidden = os.environ | {"VK_DRIVER_FILES": "none"}
    ended = servers.logitree("score", "-", "--model", llama, "--device=webgpu", env=hidden)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.splitlines()[-1].startswith("logitree: cannot run on webgpu, since ")
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr(webgpu, "_adapters", webgpu._adapters.__wrapped__)
    with pytest.raises(ModelError, match=r"pip install 'logitree\[webgpu\]'"):
        selection.choose_device("webgpu")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_never_falls_back_to_the_cpu(repository):
    """ONNX Runtime itself only warns."""
    with pytest.raises(ModelError, match=r"CUDAExecutionProvider|on cuda:99"):
        Session(repository / "logits/1/head.onnx", Device("cuda", 99))
