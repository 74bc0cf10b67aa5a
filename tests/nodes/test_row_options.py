from logitree_nodes.scoring.rules import RowOptions
from tools.write_options import outdated


def test_the_configs_have_the_row_options():
    assert not outdated(), "run python -m tools.write_options"


def test_a_new_option_reaches_both_nodes_through_both_ensembles():
    wider = type("Wider", (), {"__annotations__": RowOptions.__annotations__ | {"floor": float}})
    counts = {
        path.parent.name: (text.count('name: "floor"'), text.count('key: "floor"'))
        for path, text in outdated(wider).items()
    }
    assert counts == {"logits": (1, 0), "scorer": (1, 0), "score_ids": (1, 2), "score_text": (1, 2)}
