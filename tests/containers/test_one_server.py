import os
import re

import numpy as np
import pytest
import tritonclient.grpc as grpc

from tests.containers.stack import NAME, build, docker, inspected, stack, until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1500)]

PARIS = {"requests": [{"prompt": "The capital of France is", "continuation": " Paris"}]}
LOGPROB = pytest.approx(-0.756473, abs=1e-4)  # As in the README, and as transformers has it.
COMPILE = """
import pathlib, shutil, subprocess, onnxruntime
from logitree_nodes.backends.cuda import compiler
from logitree_nodes.kernels.cuda.head import pick
assert not any(map(shutil.which, ["cc", "gcc", "clang", "zig"]))
assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
onnxruntime.preload_dlls()
loaded = pathlib.Path("/proc/self/maps").read_text()
provider = pathlib.Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
needs = subprocess.check_output(["ldd", provider], text=True).splitlines()
lacking = {x.split()[0] for x in needs if "not found" in x and f"/{x.split()[0]}" not in loaded}
assert lacking <= {"libcuda.so.1"}, lacking  # The driver is the host's.

types = dict(x="*fp16", weights="*fp16", readings="*i32", targets="*i32", out="*fp32")
types |= dict.fromkeys(["entries", "depth", "stride"], "i32")
constants = dict(row_scales=None, weight_scales=None, bias=None, TERMS=1, CAP=0.0, BM=16)
variant = compiler.Variant(pick, tuple(types.items()), tuple(constants.items()), 4, 2)
assert compiler.compile_kernel(variant, 90).image.startswith(b"\\x7fELF")
assert list(pathlib.Path("/models/built/kernels").rglob("pick.cubin"))
"""


def test_the_cpu_profile_serves_behind_a_key_and_starts_again_with_no_network(models):
    with stack(models, "cpu", LOGITREE_API_KEY="k") as cpu:
        cpu.up()
        assert cpu.compose("exec", "cpu", "id", "-u").strip() == "10001"
        log = cpu.output
        assert log.index("Fetching") < log.index("Building") < log.index("curl")
        lines = docker("logs", "--timestamps", cpu.container("cpu"))
        assert len(re.findall(r"\dZ \W*Building", lines)) > 1  # So one came before its end.

        key = {"authorization": "Bearer k"}
        [result] = cpu.post("/score/text", json=PARIS, headers=key).json()["results"]
        assert result["sum"] == LOGPROB
        ids = {"prompt_ids": [504, 3575, 282, 4649, 314], "continuation_ids": [7042]}
        inputs = [
            grpc.InferInput(name, [1, len(x)], "INT64").set_data_from_numpy(np.array([x]))
            for name, x in ids.items()
        ]
        with grpc.InferenceServerClient(cpu.grpc) as client:
            assert client.infer("score_ids", inputs, headers=key).as_numpy("sum") == result["sum"]
            assert client.is_server_ready()
            with pytest.raises(grpc.InferenceServerException, match="UNAUTHENTICATED"):
                client.infer("score_ids", inputs)
        assert cpu.get("/v2/health/ready").status_code == 200
        refused = [cpu.post("/score/text", json=PARIS), *map(cpu.get, ["/metrics", "/v1/models"])]
        assert {x.status_code for x in refused} == {401}

        cpu.compose("down")
        alone = "--network=none", f"--volume={NAME}_models:/models", "--health-interval=1s"
        name = docker("run", "--detach", *alone, f"{NAME}:cpu").strip()
        try:
            until(lambda: inspected(name)["State"]["Health"]["Status"] == "healthy", 60)
            assert "Building" not in docker("logs", name)
        finally:
            docker("rm", "--force", name)


@pytest.mark.parametrize(("variables", "status"), [({}, 403), ({"BIND": "127.0.0.1"}, 200)])
def test_no_web_page_reaches_a_server_that_is_published_as_by_default(models, variables, status):
    with stack(models, "cpu", MODEL="/mnt/models/llama", **variables) as cpu:
        cpu.up()
        names = "rebound.example.com", "localhost:8000", "cpu:8000"
        found = [cpu.get("/v1/models", headers={"host": name}).status_code for name in names]
    assert found == [status, 200, 200]


def test_the_gpu_image_compiles_its_kernels_and_never_serves_on_the_cpu(models):
    with stack(models, "gpu", MODEL="/mnt/models/llama") as gpu:
        gpu.compose("up", "--detach")
        until(lambda: inspected(gpu.container("logitree"))["RestartCount"])
        assert gpu.health("logitree") != "healthy"
        assert "started without GPUs" in gpu.output and "curl" not in gpu.output
    docker("run", "--rm", "--network=none", "--entrypoint=python", f"{NAME}:gpu", "-c", COMPILE)


def test_pips_settings_stay_out_of_the_image(bases, tmp_path, monkeypatch):
    """A setting that pip refuses shows that it arrives."""
    image = build("cpu", bases, KIND="cpu")
    described = docker("history", "--no-trunc", image) + docker("inspect", image)
    assert "PIP_" not in described and os.environ.get("PIP_CERT", "PIP_") not in described
    assert not docker("run", "--rm", "--entrypoint=find", image, "/run", "-name", "pip_*")

    (config := tmp_path / "pip.conf").write_text("[install]\nno-index = true\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    with pytest.raises(AssertionError, match=r"ERROR: .*blingfire"):
        build("refused", bases, KIND="cpu", EXTRAS="blingfire")
