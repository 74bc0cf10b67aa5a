"""A divergence and a teacher's candidates on each device, against the oracle."""

import numpy as np
import pytest

from logitree import Client
from tests.support import checkpoints, oracle, tokenizers
from tests.support.operators import DTYPES

TEXT = "".join(f"I like basketball {n}. " for n in range(4))


@pytest.mark.parametrize("seed", range(4))
def test_the_kernel_for_any_two_heads(cuda, seed, monkeypatch):
    from logitree_nodes.backends.cuda import driver, gpu, head, program, rows, two_heads
    from logitree_nodes.scoring.divergence import compared
    from tests.gpu.guarded import guard

    guard(monkeypatch)
    (own := gpu.gpu_at(0)).enter()
    random, vocabulary, count = np.random.default_rng(seed), [1, 129, 256, 700][seed], 131
    heads, hidden, logits = [], [], []
    for depth, stored, cap in zip((3, 90), random.choice([*DTYPES], 2), (0.0, 9.0), strict=True):
        weights = random.normal(0, 0.3, (vocabulary, depth)).astype(DTYPES[stored])
        bias = random.standard_normal(vocabulary, np.float32)
        hidden.append(random.standard_normal((count, depth), np.float32))
        plain = hidden[-1].astype(float) @ weights.astype(float).T + bias
        logits.append(cap * np.tanh(plain / cap) if cap else plain)
        sent = program.Tensor(driver.Buffer.of(own, bias))
        heads.append(head.Head(own, rows.uploaded(own, weights, "float32"), sent, cap, 0))
    targets, temperatures = random.integers(vocabulary, size=count), np.full(count, 0.8)

    both = two_heads.TwoHeads(*heads, 1 << 20)
    fields = both.reduce(*hidden, targets, temperatures)
    found = compared(fields, temperatures)._asdict()
    for name, right in oracle.divergence(*logits, targets, 0.8).items():
        np.testing.assert_allclose(found[name], right, atol=2e-5, err_msg=name)
    assert (both.reduce(*(x[-2:] for x in (*hidden, targets, temperatures))) == fields[-2:]).all()
    itself = two_heads.TwoHeads(heads[1], heads[1], 1 << 20)
    same = itself.reduce(hidden[1], hidden[1], targets, temperatures)
    assert not compared(same, temperatures).kl.any()


def test_through_the_nodes(any_device, tmp_path, caplog):
    a = checkpoints.write_llama(tmp_path / "a", num_hidden_layers=1)
    b = checkpoints.write_llama(tmp_path / "b", num_hidden_layers=1, edit=checkpoints.blurred)
    ids = tokenizers.sentencepiece().encode(TEXT).ids
    lists = np.random.default_rng(0).integers(400, size=(len(ids) - 1, 3))
    with Client(model={"a": a, "b": b}, device=any_device, threads=1, cache_mb=1) as client:
        found = client.divergence(TEXT, against="b")
        score = client.score(ids[:1], ids[1:], candidate_ids=lists, ranks=True)
    ours, theirs = (oracle.forward(x, ids[:-1]) for x in (a, b))
    for name, right in oracle.divergence(ours, theirs, ids[1:]).items():
        np.testing.assert_allclose(getattr(found, name), right, atol=1e-4, err_msg=name)
    right = np.take_along_axis(ours - np.logaddexp.reduce(ours, 1, keepdims=True), lists, 1)
    np.testing.assert_allclose(score.candidate_logprobs, right, atol=1e-4)
    assert score.ranks == oracle.positions(ours, ids[1:])[1].tolist()
    assert "standard body" not in caplog.text
