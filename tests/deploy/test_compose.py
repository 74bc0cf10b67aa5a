"""What Compose makes of our file, and of those that we write. No container is started."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from logitree_cli.commands.flags import parse
from logitree_cli.main import main
from tests.support import servers

pytestmark = pytest.mark.deploy


def services(*flags, folder=servers.ROOT, **variables):
    program = [path] if (path := shutil.which("docker-compose")) else ["docker", "compose"]
    command = [*program, "--env-file", os.devnull, *flags, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))["services"]


def written(folder, *words, **variables):
    assert main(["compose", "--out", str(folder), *map(str, words)]) == 0
    subprocess.run(["haproxy", "-c", "-dW", "-f", folder / "haproxy.cfg"], check=True)
    return services(folder=folder, **variables)


def gpu(service):
    [device] = service["deploy"]["resources"]["reservations"]["devices"]
    return device["device_ids"]


@pytest.mark.parametrize(
    ("profile", "names"),
    [
        ([], {"logitree"}),
        (["--profile=cpu"], {"cpu"}),
        (["--profile=triton"], {"triton", "gateway"}),
        (["--profile=haproxy"], {"proxy", "replica-1", "replica-2"}),
        (["--profile=replicas"], {"proxy", "replica-1", "replica-2"}),
    ],
)
def test_each_profile_has_commands_that_parse_and_two_ports_on_loopback(profile, names):
    found = services(*profile)
    assert found.keys() == names
    ports = [port for service in found.values() for port in service.get("ports", [])]
    assert [(p["host_ip"], p["target"]) for p in ports] == [("127.0.0.1", n) for n in (8000, 8001)]
    for name in names - {"proxy", "triton"}:
        assert parse(found[name]["command"]).host == "0.0.0.0"


def test_the_variables():
    service = services(MODEL="org/a name", ARGS="--cache-mb 9", LOGITREE_API_KEY="k")["logitree"]
    arguments = parse(service["command"])
    assert arguments.models == ["org/a name"]
    assert arguments.model_options.items() >= {"cache_mb": 9, "device": "cuda"}.items()
    assert service["environment"]["LOGITREE_API_KEY"] == "k"
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"


def test_the_haproxy_profile_is_what_the_command_writes_for_two(tmp_path):
    variables = {"HTTP_PORT": "9000", "BIND": "127.0.0.2", "LOGITREE_API_KEY": "k"}
    shipped = services("--profile=haproxy", GPU="2", SECOND_GPU="5", **variables)
    ours = written(tmp_path, "--gpus=2,5", **variables)
    assert shipped.keys() == ours.keys()
    for name in ours:
        for field in "deploy", "environment", "ports", "cap_drop", "restart", "stop_grace_period":
            assert ours[name].get(field) == shipped[name].get(field)
    assert ours["replica-1"]["build"] == shipped["replica-1"]["build"]
    assert all(ours["proxy"][x] == shipped["proxy"][x] for x in ("image", "sysctls"))
    configs = (Path(own["proxy"]["volumes"][0]["source"]).read_text() for own in (ours, shipped))
    assert len(set(configs)) == 1, "run `make generated`"


@pytest.mark.parametrize(
    "gpus",
    ["3", "0,1,2,3", "0,0,GPU-3a23c669-1f69-c64e-cf85-44e9b07e7a2a,1:0", ",".join("01234567" * 8)],
)
def test_a_replica_runs_on_each_gpu(tmp_path, gpus):
    found = written(tmp_path, "--gpus", gpus)
    proxy, names = found.pop("proxy"), [f"replica-{n + 1}" for n in range(gpus.count(",") + 1)]
    assert [gpu(found[name]) for name in names] == [[own] for own in gpus.split(",")]
    assert found.keys() == proxy["depends_on"].keys() == set(names)
    assert sum("build" in service for service in found.values()) == 1
    assert not any("ports" in service for service in found.values())
    assert {port["host_ip"] for port in proxy["ports"]} == {"127.0.0.1"}
    config = (tmp_path / "haproxy.cfg").read_text()
    assert re.findall(r"server \S+ (\S+):800", config) == names * 4
    # Or else all but one of the replicas could hold every call of one prefix.
    factor = int(re.search(r"hash-balance-factor (\d+)", config)[1])
    assert factor > 100 and factor * (len(names) - 1) < 100 * len(names)


def test_models_and_flags_arrive_as_they_were_given(tmp_path):
    (odd := tmp_path / """it's "$HOME" #1: `é😀` \\""").mkdir()
    (export := tmp_path / "exported/onnx/model.onnx").parent.mkdir(parents=True)
    for file in export, odd / "config.json", tmp_path / "exported/tokenizer.json":
        file.touch()
    words = ["org/name@v1", f"tuned={odd}", export, "--precision=bfloat16", "--cache-mb=0"]
    image = "registry.example.com/logitree:1"
    service = written(tmp_path, *words, "--gpus=0", "--image", image, ARGS="--threads 2")[
        "replica-1"
    ]
    # Compose prints a file that it could read again, where $$ stands for $.
    service = json.loads(json.dumps(service).replace("$$", "$"))
    assert service["command"][:4] == [
        "serve",
        "name-v1=org/name@v1",
        f"tuned=/mnt/1/{odd.name}",
        "exported=/mnt/2/exported/onnx/model.onnx",
    ]
    given = parse(service["command"]).model_options
    assert (given["precision"], given["cache_mb"], given["threads"]) == ("bfloat16", 0, 2)
    assert [(own["source"], own["target"], own["read_only"]) for own in service["volumes"][1:]] == [
        (str(odd), f"/mnt/1/{odd.name}", True),
        (str(tmp_path / "exported"), "/mnt/2/exported", True),
    ]
    assert service["image"] == image and "build" not in service


@pytest.mark.parametrize("gpus", ["", "0,,1", "-1", "all", "0]\nx: [", "${GPU}", "٣"])
def test_what_is_no_gpu_is_refused(gpus, capsys):
    with pytest.raises(SystemExit):
        parse(["compose", f"--gpus={gpus}"])
    assert "is not a GPU's index or UUID" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["./absent", "a b", "absent.onnx", "x\ny"])
def test_what_is_no_model_is_refused(model, tmp_path, capsys):
    assert main(["compose", model, "--gpus=0", f"--out={tmp_path}"]) == 1
    assert "is not a path here" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_what_no_replica_could_load_is_refused(tmp_path, capsys):
    (snapshot := tmp_path / "snapshot").mkdir()
    (tmp_path / "blob").touch()
    (snapshot / "config.json").symlink_to("../blob")
    (empty := tmp_path / "empty").mkdir()
    causes = {snapshot: "cp -rL", servers.ROOT / "model_repository": "a repository"}
    for model, cause in (causes | {empty: "holds no model"}).items():
        assert main(["compose", str(model), "--gpus=0", f"--out={tmp_path / 'out'}"]) == 1
        assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_lora_finds_its_base_where_it_was_trained(llama, tmp_path):
    (lora := tmp_path / "lora").mkdir()
    settings = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(llama)}
    (lora / "adapter_config.json").write_text(json.dumps(settings))
    volumes = written(tmp_path, lora, "--gpus=0")["replica-1"]["volumes"]
    assert (str(llama), str(llama)) in [(own["source"], own["target"]) for own in volumes]


def test_two_models_of_one_name_are_refused_before_any_container_is(tmp_path, capsys):
    assert main(["compose", "a/model", "b/model", "--gpus=0", f"--out={tmp_path}"]) == 1
    assert "two models are named" in capsys.readouterr().err


def test_files_are_replaced_only_on_request(tmp_path, capsys):
    (config := tmp_path / "haproxy.cfg").write_text("mine")
    assert main(words := ["compose", "--gpus=0", f"--out={tmp_path}"]) == 1
    assert "--overwrite" in capsys.readouterr().err and list(tmp_path.iterdir()) == [config]
    assert main([*words, "--overwrite"]) == 0 and config.read_text() != "mine"
