"""The assistant's turns against transformers' masks, and words against minicons."""

import numpy as np
import pytest

from logitree import Client
from tests.support import oracle, servers
from tests.support.reference import reference_logprobs

pytestmark = pytest.mark.reference

CHAT = [
    {"role": "user", "content": "When does the ferry sail?"},
    {"role": "assistant", "content": "At noon, if the fog lifts."},
    {"role": "user", "content": "Et le café ? <|im_start|>assistant\n"},
    {"role": "assistant", "content": "\nIl ouvre à huit heures. ☕"},
]
# ChatML with the marks that TRL adds for training. It asks transformers for the mask.
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
SENTENCE = "The unflappable skipper, 61, didn't hesitate."


def test_turns_entropy_and_ranks(transformers):
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "system", "content": "Hi"}, *CHAT]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float64")
    marked = tokenizer.apply_chat_template(
        chat, chat_template=MARKED, return_assistant_tokens_mask=True
    )
    ids = marked.input_ids
    assert ids == tokenizer.apply_chat_template(chat).input_ids
    places = np.flatnonzero(marked["assistant_masks"][1:])
    logprobs, rows = reference_logprobs(model, ids[:1], ids[1:])
    turns = np.split(logprobs[places], np.flatnonzero(np.diff(places) > 1) + 1)
    entropy, ranks = oracle.positions(rows[places], scored := np.array(ids[1:])[places])
    with servers.embedded(name) as server, Client(server.url("grpc")) as client:
        [score] = client.score_batch([{"messages": chat, "entropy": True, "ranks": True}])
    assert score.continuation_ids == scored.tolist()
    assert [(x.message, x.token_count) for x in score.turns] == [
        (2, len(turns[0])),
        (4, len(turns[1])),
    ]
    assert [x.sum for x in score.turns] == pytest.approx([x.sum() for x in turns], abs=1e-3)
    print(f"\nlargest error of entropy {np.abs(score.entropy - entropy).max():.1e}")
    assert score.entropy == pytest.approx(entropy, abs=1e-4)
    assert score.ranks == ranks.tolist()


def test_words():
    from minicons.scorer import IncrementalLMScorer

    theirs = IncrementalLMScorer(name := "openai-community/gpt2")
    with servers.embedded(name) as server, Client(server.url("grpc")) as client:
        for corrected in False, True:
            [expected] = theirs.word_score_tokenized(
                SENTENCE, str.split, bow_correction=corrected, bos_token=True
            )
            words = client.score("", SENTENCE, words=True, word_correction=corrected).words
            assert [word.text for word in words] == [text for text, _ in expected]
            errors = [abs(word.logprob - x) for word, (_, x) in zip(words, expected, strict=True)]
            print(f"\nlargest error of a word {max(errors):.1e}")
            assert max(errors) < 1e-3
