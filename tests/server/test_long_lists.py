"""Lists of ids that are read in pieces."""

import pytest

IDS = [at % 397 for at in range(300_000)]


@pytest.mark.parametrize("last", [7, 7.0])
def test_a_long_list_comes_through_whole(server, last):
    [result] = server.score({"prompt_ids": [1], "continuation_ids": [*IDS, last]})["results"]
    assert result["over_ctx"] and result["continuation_ids"] == [*IDS, 7]


def test_a_fault_in_one_is_named_by_its_place(server):
    request = {"prompt_ids": [*IDS, "a,b"], "continuation_ids": [1]}
    assert "prompt_ids[300000] is 'a,b'" in server.post("/score", json={"requests": [request]}).text
    assert "[300000] is 400" in server.post("/detokenize", json={"tokens": [*IDS, 400]}).text
