import random

import numpy as np
import pytest

from logitree_nodes.scoring.windows import windows


@pytest.mark.parametrize("seed", range(40))
def test_each_id_is_scored_once_after_all_that_fits(seed):
    draw = random.Random(seed)
    ids, size = list(range(1, draw.randint(1, 40))), draw.randint(1, 9)
    stride, restart = draw.randint(1, size), draw.random() < 0.5
    own_start = [0] * (draw.random() < 0.3)
    pieces = np.split(np.array(own_start + ids, int), sorted(draw.choices(range(20), k=3)))
    made = windows(pieces, size, stride, start_id=0, restart=restart)
    cut = [(prompt.tolist(), scored.tolist()) for prompt, scored in made]
    assert [token for _, scored in cut for token in scored] == ids
    assert [len(scored) for _, scored in cut[1:-1]] == [stride] * (len(cut) - 2)
    for prompt, scored in cut:
        expected = list(range(scored[-1]))[-size:]
        assert prompt + scored[:-1] == ([0, *expected[1:]] if restart else expected)
