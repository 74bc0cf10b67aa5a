"""What needs no cluster: the class on a batch, and the actors' sizes."""

import numpy as np
import pyarrow as pa
import pytest

from logitree import InvalidRequestError, RayScorer
from logitree_cli.jobs.cluster import actors_for
from logitree_cli.options import JobOptions
from tests.support.commands import logprob


def test_a_batch_gains_its_results_and_loses_nothing(llama):
    options = {"columns": {"prompt": "q"}, "fields": {"choices": [" yes", " Paris"]}, "threads": 1}
    with RayScorer(llama, "choose", **options) as scorer:
        own = {"q": ["Hi", "The"], "choices": [None, [" a"]], "index": pa.array([7, 8], pa.int8())}
        table = scorer(pa.table(own))
        assert table.select(["q", "choices", "input_index"]).columns == pa.table(own).columns
        expected = [
            [logprob(llama, "Hi", x) for x in (" yes", " Paris")],
            [logprob(llama, "The", " a")],
        ]
        assert table["scores"].to_pylist() == [pytest.approx(x, abs=1e-4) for x in expected]
        assert scorer(pa.table(own)[:0]).schema == table.schema
        batch = {"q": np.array(["The"], object), "choices": np.array([[" a"]], object)}
        assert scorer(batch)["scores"] == table["scores"][1:]
        with pytest.raises(ValueError, match="no column 'q'"):
            scorer({"prompt": ["Hi"]})
    with pytest.raises(ValueError, match="'body' is not a field of perplexity"):
        RayScorer(llama, columns={"body": "text"})


MIXED = [{"CPU": 0}, {"CPU": 20}, {"CPU": 32, "GPU": 4}]


@pytest.mark.parametrize(
    ("nodes", "device", "threads", "expected"),
    [
        (MIXED, None, None, ({"num_gpus": 1, "num_cpus": 0}, 4)),
        (MIXED, "cpu", None, ({"num_cpus": 8}, 6)),
        (MIXED, "cpu", 32, ({"num_cpus": 32}, 1)),
        ([{"CPU": 2}, {"CPU": 5}], "auto", None, ({"num_cpus": 2}, 3)),
        (MIXED, "cpu", 33, "has 33 CPUs"),
        (MIXED, "cuda:1", None, "Ray gives each actor its GPU"),
        (MIXED[:2], "cuda", None, "has no GPU"),
    ],
)
def test_an_actor_for_each_gpu_or_group_of_cores(nodes, device, threads, expected):
    given = {name: x for name, x in {"device": device, "threads": threads}.items() if x}
    arguments = JobOptions(command="score", model_options=given)
    if isinstance(expected, str):
        with pytest.raises(InvalidRequestError, match=expected):
            actors_for(nodes, arguments)
    else:
        assert actors_for(nodes, arguments) == expected
