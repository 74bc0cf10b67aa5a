import itertools
import re

import numpy as np
import pytest

from logitree_nodes import InputError
from logitree_nodes.runtime.card import StateTokens
from logitree_nodes.scoring import rules

IDS = {"x": 0, "U": 1, "A": 2, "E": 3, "0": 10, "1": 11}
STATE = StateTokens(count=2, user_id=1, assistant_id=2, end_id=3)


def check(prompt, continuation="x"):
    ids = (np.array([IDS[letter] for letter in text], np.int64) for text in (prompt, continuation))
    rules.check(*ids, 10, STATE)


@pytest.mark.parametrize(
    ("prompt", "position"),
    [
        ("01", 0),
        ("xE01", 2),  # No turn.
        ("UxE01", 3),  # No reply.
        ("AxE01", 3),  # An assistant marker outside a turn starts nothing.
        ("UEAxE01", 5),  # The end token closed the turn.
        ("UAxUE01", 5),  # A new user marker left the reply unclosed.
        ("UAEx01", 4),
        ("UAEx1", 4),
        ("UAEE01", 4),
        ("UAE0", 3),
        ("UAE10", 3),
        ("UAE0x1", 3),
        ("UAE0101", 5),
    ],
)
def test_a_bad_state_block_is_refused_by_position(prompt, position):
    with pytest.raises(InputError, match=f"position {position} "):
        check(prompt)


def test_every_short_sequence_agrees_with_a_regular_expression():
    closed_reply = re.compile(r"U[^UE01]*A[^UE01]*E01")
    for letters in itertools.product(IDS, repeat=6):
        for prompt in ("".join(letters), "UAE01" + "".join(letters[:5]))[: 1 + (letters[5] == "x")]:
            allowed = not re.search("[01]", closed_reply.sub("E", prompt))
            try:
                check(prompt)
            except InputError:
                assert not allowed, prompt
            else:
                assert allowed, prompt


@pytest.mark.parametrize(
    ("prompt", "continuation", "cause"),
    [
        ([99], [], "continuation_ids is empty"),
        ([10, 12], [10], r"prompt_ids\[1\] is 12, outside \[0, 12\)"),
        ([-1], [0], r"prompt_ids\[0\] is -1"),
        ([10], [0, 10], r"continuation_ids\[1\] is 10, outside \[0, 10\)"),
    ],
)
def test_checks_come_in_order(prompt, continuation, cause):
    with pytest.raises(InputError, match=cause):
        rules.check(np.array(prompt), np.array(continuation), 10, STATE)
