"""`--per token`, `--per word`, and chats that are scored whole."""

import math

import pytest

from logitree import InvalidRequestError, Score
from logitree.core.routes.score import Word
from logitree_cli.jobs.writers import positions
from tests.support import oracle, tokenizers
from tests.support.commands import logprob, read_csv

TEXT = "I like  🦊 café Paris"
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Hi", "I like", "It", "yes"], strict=True)
]


@pytest.fixture(scope="module")
def expected(llama):
    """Each token's id, log-probability, entropy and rank, and where each word's tokens start."""
    encode = tokenizers.sentencepiece().encode
    start, *ids = encode(TEXT).ids
    rows = oracle.forward(llama, [start, *ids[:-1]])
    columns = ids, oracle.score(rows, ids)["logprobs"], *oracle.positions(rows, ids)
    firsts = [0, *(len(encode(TEXT[:end]).ids) - 1 for end in (1, 6, 9, 14))]
    return list(zip(*columns, strict=True)), firsts


def test_a_row_for_each_token(folder, expected):
    rows = [{"key": "a", "prompt": "", "continuation": TEXT, "rank": "x", "entropy": 0.5}]
    ran = folder.run("score", "--per=token", "--entropy", "--ranks", rows=rows)
    for at, (row, own) in enumerate(zip(ran.rows, expected[0], strict=True)):
        found = [row[name] for name in ("token_id", "logprob", "entropy", "rank")]
        assert found == pytest.approx(own, abs=1e-4)
        assert 2 ** -row["surprisal"] == pytest.approx(math.exp(row["logprob"]))
        copied = [row[name] for name in ("i", "key", "position", "input_rank", "input_entropy")]
        assert copied == [0, "a", at, "x", 0.5]
    assert "".join(row["token"] for row in ran.rows) == TEXT and ran.summary["rows"] == 1


def test_a_word_has_the_entropy_and_rank_of_its_first_token(folder, expected):
    file = folder.file("in.csv", f"Sentence,words\n{TEXT},005\n{'a ' * 400},400\n")
    flags = "--prompt=", "--column=continuation=sentence", "--per=word", "--entropy", "--ranks"
    folder.run("score", file, *flags, "-o", out := folder.path / "out.csv")
    (*rows, too_long), (tokens, firsts) = read_csv(out), expected
    assert [row["word"] for row in rows] == TEXT.split()
    for row, first, stop in zip(rows, firsts, [*firsts[1:], None], strict=True):
        own = sum(token[1] for token in tokens[first:stop]), *tokens[first][2:]
        found = [float(row[name]) for name in ("logprob", "entropy", "rank")]
        assert found == pytest.approx(own, abs=1e-4)
        assert (TEXT[int(row["start"]) : int(row["end"])], row["words"]) == (row["word"], "005")
    assert (too_long["i"], too_long["over_ctx"], too_long["word"]) == ("1", "true", "")


def test_the_correction_moves_a_space_to_the_word_before_it(folder, llama):
    tokenizer = tokenizers.sentencepiece()
    spaced = [token for name, token in tokenizer.get_vocab().items() if name.startswith("▁")]
    row = oracle.forward(llama, tokenizer.encode("Hi").ids)[-1]
    space = math.log(sum(map(math.exp, oracle.score([row] * len(spaced), spaced)["logprobs"])))
    ran = folder.run("score", "--continuation=Hi yes", "--per=word", "--word-correction")
    assert ran.rows[0]["logprob"] == pytest.approx(logprob(llama, "", "Hi") + space, abs=1e-4)


def test_words_find_their_tokens_in_a_text_that_was_composed():
    text = "e\u0301 e\u0301 a"
    words = [Word(text=text[a:b], start=a, end=b, logprob=-1) for a, b in ((0, 2), (3, 5), (6, 7))]
    lists = {"tokens": ["é", " ", "é", " a"], "ranks": [1, 2, 3, 4], "continuation_ids": [0] * 4}
    score = Score(i=0, prompt_tokens=1, over_ctx=False, words=words, **lists)
    assert [row["rank"] for row in positions.rows(score, "word", text)] == [1, 2, 4]
    with pytest.raises(InvalidRequestError, match="pass --per token"):
        list(positions.rows(score, "word", text + "  "))


def test_messages_alone_score_the_assistants_turns(folder, llama):
    first = "<s>[user]Hi</s>[assistant]"
    second = f"{first}I like</s>[user]It</s>[assistant]"
    sums = logprob(llama, first, "I like</s>"), logprob(llama, second, "yes</s>")
    cell = repr(CHAT)
    ran = folder.run("score", file := folder.file("in.csv", f'Messages,continuation\n"{cell}",\n'))
    [row] = ran.rows
    assert [turn["sum"] for turn in row["turns"]] == pytest.approx(sums, abs=1e-4)
    assert row["perplexity"] == pytest.approx(math.exp(-sum(sums) / len(row["tokens"])), rel=1e-4)
    assert ran.summary["measures"].keys() == {"sum", "perplexity"}
    words = [(row["message"], row["word"]) for row in folder.run("score", file, "--per=word").rows]
    assert words == [(1, "I"), (1, "like"), (1, "</s>"), (3, "yes"), (3, "</s>")]


def test_a_run_of_words_resumes_at_a_whole_row(folder):
    rows = [{"prompt": "", "continuation": f"Hi {n}"} for n in range(257)]
    flags = "--per=word", "-o", (out := folder.path / "out.jsonl")
    folder.refusal("score", *flags, rows=[*rows[:256], {}])
    assert "other rows or flags" in folder.refusal("score", *flags[1:], rows=rows)
    assert folder.run("score", *flags, rows=rows).summary["rows"] == 257
    assert len(out.read_text().splitlines()) == 2 * 257


def test_ids_have_no_words(folder):
    rows = [{"prompt_ids": [1], "continuation_ids": [5]}]
    assert "line 1: --per word needs a text" in folder.refusal("score", "--per=word", rows=rows)
    assert folder.run("score", "--per=token", rows=rows).rows[0]["token_id"] == 5
