"""Real server processes, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
LOGITREE = str(Path(sys.executable).parent / "logitree")
TRITON_VENV = ROOT / ".venv-triton"
# These calls have no TLS, and reading the authorities' certificates would be most of their work.
_PLAIN = {"timeout": 600, "verify": False}


@dataclass
class Server:
    http: str
    grpc: str
    process: subprocess.Popen
    log: Path

    @property
    def output(self):
        return self.log.read_text()

    def url(self, scheme="http"):
        return f"{scheme}://{getattr(self, scheme[:4])}"

    def get(self, path, **options):
        return httpx.get(self.url() + path, **_PLAIN | options)

    def post(self, path, **options):
        return httpx.post(self.url() + path, **_PLAIN | options)

    def metrics(self):
        """By name, and then the labels' values."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {(x.name, *x.labels.values()): x.value for own in families for x in own.samples}

    def score(self, *requests, path="/score"):
        response = self.post(path, json={"requests": requests})
        assert response.status_code == 200, response.text
        return response.json()


def logitree(*arguments, **options):
    command = [LOGITREE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@contextmanager
def embedded(*arguments, program=LOGITREE, verb="serve", **options):
    words = program if isinstance(program, list) else [program]
    command = [*words, verb, "--http-port=0", "--grpc-port=0", *map(str, arguments)]
    with running(command, **options) as (process, log):
        wait(process, log, lambda: "curl" in log.read_text())
        yield Server(
            *re.search(r"https?://(\S+) and grpcs?://(\S+)\.", log.read_text()).groups(),
            process,
            log,
        )


@contextmanager
def triton(repository, python_venv=TRITON_VENV, flags=()):
    """The tritonserver inside nvidia-pytriton. It is old, so it is for tests on loopback alone."""
    [packages] = TRITON_VENV.glob("lib/python*/site-packages")
    home, version = packages / "pytriton/tritonserver", packages.parent.name.removeprefix("python")
    ask = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    libdir = subprocess.check_output([python_venv / "bin/python", "-c", ask], text=True).strip()
    environment = os.environ | {
        "LD_LIBRARY_PATH": f"{packages / 'nvidia_pytriton.libs'}:{libdir}",
        "PATH": f"{python_venv / 'bin'}:{os.environ['PATH']}",
    }
    http, grpc = free_ports(2)
    with tempfile.TemporaryDirectory() as backends:
        (backend := Path(backends, "python")).mkdir()
        stub = home / f"python_backend_stubs/{version}/triton_python_backend_stub"
        for path in (*home.glob("backends/python/*.*"), stub):
            (backend / path.name).symlink_to(path)
        command = [
            home / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={backends}",
            *("--http-address=127.0.0.1", f"--http-port={http}"),
            *("--grpc-address=127.0.0.1", f"--grpc-port={grpc}"),
            "--allow-metrics=false",
            *flags,
        ]
        with running(command, env=environment) as (process, log):
            wait(process, log, lambda: listens(http) and listens(grpc))
            yield Server(f"127.0.0.1:{http}", f"127.0.0.1:{grpc}", process, log)


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


@contextmanager
def running(command, **options):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True, **options
        )
        try:
            yield process, Path(log.name)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Triton's stubs too.
            process.wait()


def wait(process, log, is_ready):
    deadline = time.monotonic() + 240
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the server did not start:\n{log.read_text(errors='replace')}")
        time.sleep(0.05)
