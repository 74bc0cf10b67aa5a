"""Isolated parts and chat templates of real models, against transformers."""

import numpy as np
import pytest

from logitree import Client, Span
from tests.support import servers
from tests.support.reference import reference_logprobs

pytestmark = [pytest.mark.reference, pytest.mark.timeout(900)]

PLACES = ["Oban", "Mull", "Skye", "Iona"]
DOCUMENTS = [
    "".join(f"On day {day} the ferry to {place} took {day * 7 + n} crates. " for day in range(12))
    for n, place in enumerate(PLACES)
]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_documents_that_have_moved_and_messages(transformers, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float64")
    question, answer = "\nOn day 3 the ferry to", " Skye took 23 crates, and the one to Iona 24."
    with servers.embedded(name) as server, Client(server.url("grpc")) as client:
        for documents in DOCUMENTS, DOCUMENTS[::-1]:
            parts = ["Logs:\n", *(Span(text, isolated=True) for text in documents), question]
            score = client.score(parts, answer)
            pieces = tokenizer(["Logs:\n", *documents, question]).input_ids
            spans = [number for number, ids in enumerate(pieces[:-1]) for _ in ids]
            prompt = [token for ids in pieces for token in ids]
            expected, _ = reference_logprobs(model, prompt, score.continuation_ids, spans)
            print(
                f"\n{name}: largest error {(error := np.abs(expected - score.logprobs).max()):.1e}"
            )
            assert error < 1e-3

        asked = [{"role": "user", "content": " Où est le ferry ? "}]
        for chat in [asked, [*asked, {"role": "assistant", "content": "Il"}]] * ("Smol" in name):
            ending = {"continue_final_message" if chat[1:] else "add_generation_prompt": True}
            ids = tokenizer.apply_chat_template(chat, **ending).input_ids
            score = client.score(chat, " est", boundary="separate")
            assert score.logprobs == client.score(ids, score.continuation_ids).logprobs
