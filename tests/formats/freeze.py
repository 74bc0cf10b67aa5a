"""Stores repositories in the current format, for every later release to open.

Run it once for each new format version: python -m tests.formats.freeze
"""

import shutil
import tempfile
from pathlib import Path

from logitree_nodes.runtime.card import FORMAT_VERSION
from tests.support import checkpoints, exports, servers

HERE = Path(__file__).parent
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}


def freeze():
    """Each checkpoint goes in too, so that the test can work out its expected scores."""
    target = HERE / f"v{FORMAT_VERSION}"
    assert not target.with_suffix(".zip").exists(), "a released format is never frozen again"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as export:
        llama = checkpoints.write_llama(Path(folder, "packed/checkpoint"), **SIZES)
        gpt2 = checkpoints.write_gpt2(Path(folder, "padded/checkpoint"), n_embd=6)
        for kind, model in ("packed", llama), ("padded", exports.write(gpt2, Path(export))):
            out = Path(folder, kind, "repository")
            servers.logitree("build", model, "--out", out).check_returncode()
        shutil.make_archive(target, "zip", folder)


if __name__ == "__main__":
    freeze()
