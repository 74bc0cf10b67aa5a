"""A tensor between two steps, which the ensemble's caller never sees."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.kserve import connect


def test_one_that_is_too_large_is_named_with_its_step(host):
    texts = np.array([[" yes" * 300]] + [["a"]] * 599, object)
    inputs = {"continuation": texts, "top_k": np.full((600, 1), 400)}
    inputs["prompt"] = np.full((600, 1), "a", object)
    cause = r"model 'logits' needs top_ids as a padded tensor of shape \[600, 30\d, 400\]"
    with connect(host) as kserve, pytest.raises(InferenceServerException, match=cause):
        kserve.infer("score_text", inputs)
