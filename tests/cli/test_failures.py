"""A command that waits, is interrupted or cannot start says so in a line."""

import signal
import socket
import subprocess
import sys

import pytest
import trustme

from logitree_cli.main import main

ROW = ["--prompt=Hi", "--continuation= yes"]
INTERRUPTING = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, details):
    if event == "import" and details[0] == "msgspec":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
from logitree_cli.main import main
sys.exit(main())
"""


@pytest.mark.parametrize("scheme", ["http", "grpc"])
@pytest.mark.parametrize("command", [["score", *ROW], ["generate", "Hi"]])
def test_a_frozen_server_gets_a_line_and_then_the_timeout(capsys, scheme, command):
    with socket.create_server(("127.0.0.1", 0)) as frozen:  # The system accepts, and nobody reads.
        url = f"{scheme}://127.0.0.1:{frozen.getsockname()[1]}"
        assert main([*command, "--url", url, "--timeout=0.2"]) == 1
    said = capsys.readouterr().err
    assert f"Waiting for {url}" in said and f"logitree: {url} did not answer in 0.2 s" in said


def test_a_slow_server_gets_lines_and_is_waited_for(capsys, server, monkeypatch):
    monkeypatch.setattr("logitree_cli.jobs.waiting._FIRST_LINE_SECONDS", 1e-6)
    assert main(["generate", "Hi", "--url", server.url()]) == 0
    out, said = capsys.readouterr()
    assert "finish_reason" in out and "(--timeout is not set)" in said


def test_ctrl_c_while_modules_load():
    ended = subprocess.run(
        [sys.executable, "-c", INTERRUPTING, "serve", "."], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGINT, "logitree: interrupted\n")


def test_ctrl_c_that_a_library_turns_into_its_own_error(capsys, monkeypatch):
    def load(_):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as error:
            raise ImportError("initialization failed") from error

    monkeypatch.setattr("logitree_cli.jobs.run.run", load)
    assert main(["score", *ROW, "--model=."]) == 130
    assert capsys.readouterr().err == "logitree: interrupted\n"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve --tls-cert cert.pem --tls-key gone.pem", "cannot read --tls-key gone.pem: No such"),
        ("serve --tls-cert key.pem --tls-key cert.pem", "--tls-cert key.pem must be PEM"),
        ("serve --tls-cert cert.pem --tls-key other.pem", "must be the certificate's own"),
        ("serve --host a..b", "--host must be an address"),
        ("serve --model-repository .", "notes has no config.pbtxt"),
        ("score notes --model .", "notes has no file to read"),
        ("generate Hi --url https://127.0.0.1:1 --ca-cert gone.pem", "certificate gone.pem: No"),
        ("generate Hi --url https://127.0.0.1:1 --ca-cert key.pem", "key.pem has no certificate"),
        ("generate Hi --url http://127.0.0.1:99999", "a port up to 65535"),
    ],
)
def test_what_stops_a_start_is_named(capsys, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # `serve` would take SIGTERM over.
    issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("key.pem")
    authority.private_key_pem.write_to_path("other.pem")
    for name in "notes", "own":
        (tmp_path / name).mkdir()
    (tmp_path / "own/config.pbtxt").touch()
    ports = ["--http-port=0", "--grpc-port=0"] * command.startswith("serve")
    assert main(command.split() + ports) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_more_threads_than_a_system_gives_are_refused(capsys):
    assert main(["score", *ROW, "--model=.", f"--threads={10**12}"]) == 1
    assert "threads must be at most 1024" in capsys.readouterr().err
