"""lm-evaluation-harness on one of a server's several models, which is then swapped."""

import shutil
from types import SimpleNamespace

import pytest

from logitree import Client, UnavailableError
from tests.support import servers

pytestmark = pytest.mark.reference

PAIR = "The capital is", " Paris"


def test_a_model_is_picked_by_name_and_no_evaluation_spans_a_swap(llama, gpt2, tmp_path):
    from logitree.lm_eval import LogitreeLM

    folder, asked = shutil.copytree(llama, tmp_path / "b"), [SimpleNamespace(args=PAIR)]
    with servers.embedded(f"a={gpt2}", f"b={folder}", "--model-control=explicit") as server:
        expected = server.post(
            "/score/text",
            json={"model": "b", "requests": [{"prompt": PAIR[0], "continuation": PAIR[1]}]},
        ).json()["results"][0]["sum"]
        with Client(server.url()) as first:
            assert first.score(*PAIR).sum != expected
        models = [
            LogitreeLM.create_from_arg_string(f"url={server.url(scheme)},model=b")
            for scheme in ("http", "grpc")
        ]
        assert [model.loglikelihood(asked)[0][0] for model in models] == [expected] * 2
        shutil.rmtree(folder)
        shutil.copytree(gpt2, folder)
        assert server.post("/v2/repository/models/b/load").status_code == 200
        with pytest.raises(UnavailableError, match="two models answered"):
            models[0].loglikelihood(asked)
