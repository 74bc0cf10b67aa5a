"""The GPU report, on a CPU and a tiny model."""

import re
import shutil
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from benchmarks.gpu.__main__ import main


def report(folder, flags):
    """The exit status, and each section by the start of its title."""
    out = folder / "report.md"
    usual = "--device cpu --shapes tiny --rounds 1 --seconds 0.01 --in-flight 2"
    status = main([*f"{usual} {flags}".split(), f"--out={out}", f"--peer-python={sys.executable}"])
    return status, {re.match(r"[\w ]+", x)[0]: x for x in out.read_text().split("\n## ")[1:]}


def test_a_report_times_a_server_and_profiles_its_operators(tmp_path):
    status, sections = report(tmp_path, "--only machine speed profile --workloads prompts")
    assert status == 0, sections
    assert "onnxruntime" in sections["Machine"]
    # Two calls of eight texts of 1,024 tokens, which share at most their start within a call.
    computed = re.search(r"\| prompts \|.* 2 calls, ([\d,]+) computed", sections["Speed"])[1]
    assert 16 * 1020 < int(computed.replace(",", "")) <= 16 * 1024
    assert "| 0.00% |" in sections["Speed"] and "| one stream |" in sections["Speed"]
    assert sections["Profile"].count("| trunk | Attention |") == 2
    assert ("Not run" in sections["Beside vllm"]) == (not find_spec("vllm"))


def test_a_failure_is_recorded_and_the_report_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    status, sections = report(tmp_path, "--only speed profile")
    assert status == 1
    for name in "Speed", "Profile":
        assert "FAILED" in sections[name] and "has no room" in sections[name]
        assert name in sections["Summary"]


@pytest.mark.parametrize("flags", ["--device auto", "--shapes huge", "--rounds 0"])
def test_a_wrong_flag_is_refused_before_any_work(tmp_path, flags):
    with pytest.raises(SystemExit, match="2"):
        report(tmp_path, flags)
    assert not [*tmp_path.iterdir()]
