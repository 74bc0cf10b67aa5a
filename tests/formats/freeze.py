"""Stores repositories and a folder of results, for every later release to open.

Run it once for each new format version: python -m tests.formats.freeze
Formats 2 and 4 in float16 are from `_in_float16`, with the `logitree` command of their time.
v5-gpu.zip has the builds for CUDA of two of `checkpoints.FAMILIES`, in float16 and in float32.
"""

import os
import shutil
import tempfile
from pathlib import Path

from logitree_cli.jobs.writers.folder_records import FORMAT_VERSION as FOLDER_VERSION
from logitree_nodes.runtime.card import FORMAT_VERSION
from tests.support import checkpoints, corpora, exports, servers

HERE = Path(__file__).parent
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}


def freeze():
    """Each checkpoint goes in too, so that the test can work out its expected scores."""
    for suffix, write in ("", _in_float32), ("-float16", _in_float16):
        if not (target := HERE / f"v{FORMAT_VERSION}{suffix}").with_suffix(".zip").exists():
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder))
                shutil.make_archive(target, "zip", folder)


def freeze_folder():
    """Results for one of two shards, by the checkpoint of v2.zip."""
    if not (target := HERE / f"folder-v{FOLDER_VERSION}").with_suffix(".zip").exists():
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as model:
            shutil.unpack_archive(HERE / "v2.zip", model)
            for name in "a.jsonl.gz", "b.parquet":
                rows = [*corpora.documents(2), {"id": 2, "text": None}]
                os.utime(corpora.write(Path(folder, "in", name), rows), (1, 1))
            flags = "--keep-input", "--on-error=skip", "--window=9", "--shard=0/2"
            command = "perplexity", "in", "-o", "out", "--model", f"{model}/packed/checkpoint"
            servers.logitree(*command, *flags, cwd=folder).check_returncode()
            for path in Path(folder, "in").iterdir():
                os.utime(path)  # A zip has no time before 1980.
            shutil.make_archive(target, "zip", folder)


def _in_float32(folder):
    _build(checkpoints.write_llama(folder / "packed/checkpoint", **SIZES), folder / "packed")
    gpt2 = checkpoints.write_gpt2(folder / "padded/checkpoint", n_embd=6)
    with tempfile.TemporaryDirectory() as export:
        _build(exports.write(gpt2, Path(export)), folder / "padded")


def _in_float16(folder):
    _build(checkpoints.write_llama(folder / "checkpoint", **SIZES), folder, "--precision=float16")


def _build(model, folder, *flags):
    servers.logitree("build", model, "--out", folder / "repository", *flags).check_returncode()


if __name__ == "__main__":
    freeze()
    freeze_folder()
