import json
import shutil

import pytest

from logitree_nodes import ModelError
from logitree_nodes.builds.store import built_model
from logitree_nodes.text.boundary import PairEncoder


def ids(encoder, text):
    return encoder.tokenizer.encode(text).ids


def test_a_tokenizer_is_shared_until_its_file_changes(llama, tmp_path):
    folder = shutil.copytree(built_model(str(llama)), tmp_path / "copy")
    (folder / "digests.json").unlink()
    first = PairEncoder.load(built_model(str(llama)))
    assert PairEncoder.load(folder) is first

    path = folder / "tokenizer.json"
    stored = json.loads(path.read_text())
    steps = [{"type": "Lowercase"}, stored["normalizer"]]
    path.write_text(json.dumps(stored | {"normalizer": {"type": "Sequence", "normalizers": steps}}))
    assert ids(PairEncoder.load(folder), "THE") == ids(first, "the") != ids(first, "THE")

    path.unlink()
    with pytest.raises(ModelError, match="cannot read the tokenizer"):
        PairEncoder.load(folder)
