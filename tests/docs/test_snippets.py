"""Follows each page of the manual from top to bottom, as a reader would.

Only the ports and the models' names are replaced. What needs a GPU, a download, Docker or make is
checked as far as it can be, and a block or a command that `Reader` does not know fails.
"""

import io
import json
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import cache

import pytest
import yaml
from google.protobuf import text_format
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tritonclient.grpc import model_config_pb2

from benchmarks import arguments as benchmark
from benchmarks.gpu import arguments as gpu_report
from logitree_cli.commands.flags import parse
from logitree_cli.main import main
from logitree_cli.options import DEFAULT_MODEL
from logitree_server.host import launch
from tests.support import checkpoints, pages, servers
from tests.support.llama_gguf import write_gguf
from tests.support.servers import ROOT

MODELS = re.compile(
    f"{DEFAULT_MODEL}|HuggingFaceTB/SmolLM2-135M|openai-community/gpt2|meta-llama/Llama-3.1-8B"
)
ADDRESSES = re.compile(r"(?<=://)[\w\[][^/\s\"'`,]*|\b(?:localhost|[\d.]{7,}):\d+")
MAKEFILE = (ROOT / "Makefile").read_text()
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.stem)


class Reader:
    """Has a method for each language of block, and one for each program."""

    def __init__(self, server, model, stack):
        self.server, self.model, self.stack = server, model, stack
        self.names = {"__name__": "__main__"}  # A page's Python blocks are one program.
        self.reply = None  # Of a curl that ended the last block.
        self.exported = set()

    def read(self, language, text):
        language = language.replace(" ", "_")
        assert hasattr(self, f"block_{language}"), f"no test knows a block of {language!r}"
        reply, self.reply = self.reply, None
        if language == "json" and reply is not None:
            assert shape(json.loads(text)) == shape(reply)
        getattr(self, f"block_{language}")(text)

    def localised(self, text):
        """Any other address fails here, so nothing is sent to a port that the tests do not own."""
        ours = {"127.0.0.1:8000": self.server.http, "127.0.0.1:8001": self.server.grpc}
        return MODELS.sub(str(self.model), ADDRESSES.sub(lambda found: ours[found[0]], text))

    def block_python(self, text):
        assert not re.search(r"Client\(\s*(\)|(?!url|model)\w+=)", text), (
            "this takes the default port"
        )
        exec(self.localised(text), self.names)

    def block_python_ray(self, text):
        """`tests/corpus` runs it, on a cluster."""
        compile(text, "block", "exec")

    def block_python_trl(self, text):
        """`tests/reference` runs it."""
        compile(text, "block", "exec")

    def block_json(self, text):
        json.loads(text)

    def block_yaml(self, text):
        yaml.safe_load(text)

    def block_pbtxt(self, text):
        whole = f"ensemble_scheduling {{ {text} }}" if text.startswith("step") else text
        text_format.Parse(whole, model_config_pb2.ModelConfig())
        configs = (path.read_text().split() for path in ROOT.glob("examples/*/*/config.pbtxt"))
        assert any(" ".join(text.split()) in " ".join(config) for config in configs)

    def block_mermaid(self, text):
        """Each name in it is a model, or a box that it defines."""
        boxes = set(re.findall(r"(\w+)[\[{(]", text))
        models = {path.name for path in launch.WIRING.iterdir()}
        assert set(re.findall(r"(?m)(?:--> |^ +)(\w+)", text)) <= boxes | models

    def block_tree(self, text):
        """Each package, with all of its folders and no others."""
        listed = {}
        for line in text.splitlines():
            if not line.startswith(" "):
                folders = listed[line.split()[0]] = set()
            else:
                folders.add(line.split()[0].rstrip("/"))
        for package, folders in listed.items():
            assert folders == {path.parent.name for path in ROOT.glob(f"{package}*/__init__.py")}

    def block_sh(self, text):
        for command, words in pages.commands(self.localised(text)):
            self.reply = None
            while re.match(r"[A-Z_]+=", words[0]):  # None of these may reach the shared server.
                assert is_read(words.pop(0).partition("=")[0])
            if words[0] in ("printf", "cp", "ls", "mkdir"):
                shell(command)
            elif words[0] == "curl":
                assert words[1].startswith(self.server.url()), "curl must start with its URL"
                self.reply = json.loads(shell(f"curl -sS --fail-with-body {command[5:]}"))
            elif words[0] == "logitree":
                self.logitree(words[1:])
            elif words[:3] == ["optimum-cli", "export", "onnx"]:  # Needs torch, and a download.
                self.exported.add(words[-1])
            elif words[0] == "llama-quantize":  # `tests/reference` runs the real one.
                weights = load_file(self.model / "model.safetensors")
                for name, stored in zip(words[1:3], ("F32", "F16"), strict=True):
                    self.exported.add(write_gguf(self.model, weights, name, stored, "default"))
            else:
                assert words[0] in CHECKS, f"no test knows the program {words[0]}"
                CHECKS[words[0]](words[1:])

    def logitree(self, words):
        arguments = parse(words)
        model = next(iter(getattr(arguments, "models", ())), getattr(arguments, "model", None))
        assert (model and model.rpartition("=")[2]) in (None, str(self.model), *self.exported)
        if words[0] == "eval":
            check_lm_eval(arguments.words)
        elif words[0] == "serve":
            self.serve(arguments, model, words[1:])
        elif words[0] != "gateway":  # Which needs Triton.
            assert main(words) == 0

    def serve(self, arguments, model, words):
        """A process takes seconds, so only a repository with models of its own gets one."""
        folder = arguments.model_repository
        if folder and any(not (launch.WIRING / x.name).exists() for x in folder.iterdir()):
            assert not {"--host", "--http-port", "--grpc-port"} & set(words)
            self.server = self.stack.enter_context(servers.embedded(*words))
        elif model not in self.exported:
            # The pages size these for real models.
            given = arguments.model_options | {"cache_mb": 1, "context": None, "device": "cpu"}
            model = model or (None if folder else str(self.model))
            with launch.load(given, model, folder) as repository:
                assert "score_text" in repository.models


def shell(command):
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shape(value):
    """All of a reply that does not depend on the model."""
    if isinstance(value, dict):
        return {name: shape(field) for name, field in value.items()}
    return [shape(item) for item in value[:1]] if isinstance(value, list) else type(value)


@cache
def is_read(variable):
    sources = (path for name in ("cli", "client", "nodes") for path in ROOT.glob(f"{name}/**/*.py"))
    return any(f'"{variable}"' in path.read_text() for path in sources)


def check_make(words):
    variables = dict(word.split("=", 1) for word in words if "=" in word)
    targets = [word for word in words if "=" not in word]
    assert set(variables) <= set(re.findall(r"(?m)^(\w+) \?=", MAKEFILE))
    assert set(targets) <= set(re.findall(r"(?m)^([a-z-]+):", MAKEFILE))
    flags = shlex.split(variables.get("ARGS", ""))
    if "serve" in targets:
        parse(["serve", *flags])
    if "bench" in targets:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["benchmarks", *flags])
            benchmark.parse(None)
    if "gpu-report" in targets:
        gpu_report.parse(flags)


def check_docker(words):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    profiles = {profile for service in services.values() for profile in service["profiles"]}
    starts = [["compose", "up"], *(["compose", "--profile", x, "up"] for x in profiles)]
    assert words in [*starts, ["compose", "logs", "-f"]]


def check_pip(words):
    assert words[0] in ("install", "uninstall", "check")
    for word in words[1:]:
        if ours := re.fullmatch(r"\.(?:\[(.+)\])?", word):
            assert not ours[1] or set(ours[1].split(",")) <= set(EXTRAS)
        elif not word.startswith("perf-analyzer"):  # Its wheel needs a newer glibc than CI has.
            assert word in MAKEFILE, "make installs no such package"


def check_lm_eval(words):
    """`make test-reference` has the harness. This only holds that each flag has its value."""
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert {"--model", "--model_args", "--tasks"} <= set(flags)
    assert all("=" in argument for argument in flags["--model_args"].split(","))


def check_perf_analyzer(words):
    flags = dict(zip(words[::2], words[1::2], strict=True))
    data = ROOT / flags["--input-data"]
    assert data.exists() and data.stem == flags["-m"]


CHECKS = {
    "perf_analyzer": check_perf_analyzer,
    "make": check_make,
    "docker": check_docker,
    "pip": check_pip,
    "lm_eval": check_lm_eval,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The pages send ids of the default model, so this one's vocabulary is as wide."""
    model = checkpoints.write_llama(tmp_path_factory.mktemp("wide"), vocab_size=49152)
    with servers.embedded(model, "--cache-mb=8", "--threads=1") as running:
        yield running


@pytest.fixture
def reader(server, llama, tmp_path, monkeypatch, caplog):
    """In a folder that looks like a checkout."""
    for name in ("cli", "client", "examples", "model_repository", "nodes", "server"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    for package in ("logitree_nodes", "logitree_server"):
        caplog.set_level("INFO", package)  # As `main` does, but this is undone afterwards.
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(  # It takes only a Hub's names.
        Tokenizer, "from_pretrained", lambda name: Tokenizer.from_file(f"{name}/tokenizer.json")
    )
    with ExitStack() as stack:
        yield Reader(server, llama, stack)


@each_page
def test_the_blocks_work(page, reader):
    for language, text, line in pages.blocks(page):
        try:
            reader.read(language, text)
        except BaseException as error:
            error.add_note(f"In the block at {page.relative_to(ROOT)}:{line}")
            raise


@each_page
def test_the_commands_in_the_prose_exist(page):
    for span in pages.code_spans(page):
        if re.match(r"(make|docker|pip) ", span):
            program, *words = shlex.split(span)
            CHECKS[program](words)


@each_page
def test_the_links_resolve(page):
    for link in pages.links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(target), link


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("", "make test", AssertionError),
        ("sh", "wget http://127.0.0.1:8000", AssertionError),
        ("sh", "make tests", AssertionError),
        ("sh", "logitree build org/name --out built", AssertionError),
        ("sh", "logitree serve --port 1", SystemExit),
        ("sh", "curl http://127.0.0.1:8000/score -d '{}'", AssertionError),
        ("python", "from logitree import Client; Client()", AssertionError),
        ("python", "url = 'http://127.0.0.1:9000'", KeyError),
    ],
)
def test_a_wrong_or_unknown_block_fails(reader, language, text, error):
    with pytest.raises(error):
        reader.read(language, text)
