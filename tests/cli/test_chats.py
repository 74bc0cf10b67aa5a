"""Chats with tools, in each dialect and each format of file."""

import csv
import json
import random

import pyarrow as pa
import pytest

from logitree import Client, RayScorer
from tests.support import oracle, servers, tokenizers
from tests.support.chats import TAGGED
from tests.support.commands import Folder, run
from tests.support.corpora import write

TOKENIZER = tokenizers.sentencepiece()
WORDS = "Hi", "yes", "The capital", 'é "B"'
KEYS = {"at": 1, "by": "é", "to": {"x": True}, "via": ["a"]}  # Arrow has one order for them.


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return write(tmp_path_factory.mktemp("template") / "own.jinja", TAGGED.encode())


@pytest.fixture(scope="module")
def server(llama, template):
    with servers.embedded(llama, "--chat-template", template) as running:
        yield running


def random_chat(draw, keys=None):
    """Its turns, each a role with a text or with calls, and its tools."""

    def call():
        own = keys or sorted(draw.sample(list(KEYS), draw.randint(1, 2)))
        return {"name": draw.choice("fg"), "arguments": {key: KEYS[key] for key in own}}

    turns = [("system", "is")] * draw.randint(0, 1) + [("user", draw.choice(WORDS))]
    if keys or draw.random() < 0.7:
        turns += [("assistant", [call() for _ in range(1 if keys else draw.randint(1, 2))])]
        turns += [("tool", draw.choice(WORDS))]
    properties = dict.fromkeys(keys or draw.sample(list(KEYS), 1), 1)
    tools = [{"name": "f", "parameters": properties}] * bool(keys or draw.randint(0, 1))
    return [*turns, ("assistant", draw.choice(WORDS))], tools


def expected(llama, turns, tools, *, last_only):
    """The ids that are scored, how many come before them, and their sum, with no template."""
    dump = json.JSONEncoder(ensure_ascii=False).encode
    text = f"<tools>{dump(wrapped(tools))}" if tools else ""
    places = []
    for role, said in turns:
        if isinstance(said, list):
            said = f"<calls>{''.join(x['name'] + dump(x['arguments']) for x in said)}</calls>"
        start = len(TOKENIZER.encode(text := f"{text}[{role}]").ids)
        ids = TOKENIZER.encode(text := f"{text}{said}</s>").ids
        if role == "assistant":
            places = [*places * (not last_only), *range(start, len(ids))]
    logprobs = oracle.score_pair(llama, ids[:1], ids[1:])["logprobs"]
    total = pytest.approx(sum(logprobs[at - 1] for at in places), abs=2e-3)
    return [ids[at] for at in places], places[0], total


def wrapped(functions):
    return [{"type": "function", "function": function} for function in functions]


def as_transformers(turns, tools):
    def message(role, said):
        is_text = isinstance(said, str)
        return {"role": role} | ({"content": said} if is_text else {"tool_calls": wrapped(said)})

    return {"messages": [message(*turn) for turn in turns], "tools": wrapped(tools) or None}


def as_openai(turns, tools):
    def call(at, own):
        text = json.dumps(own["arguments"], separators=(",", ":"))
        return {"id": f"c{at}", "function": {"arguments": text, "name": own["name"]}}

    def message(role, said):
        own = {"role": role.replace("system", "developer"), "content": None, "refusal": None}
        if isinstance(said, str):
            return own | {"content": said, "tool_calls": []}
        return own | {"tool_calls": [call(*x) for x in enumerate(said)]}

    return {"messages": [message(*turn) for turn in turns], "tools": wrapped(tools)}


def as_sharegpt(turns, tools):
    def turn(role, said):
        if isinstance(said, list):
            return {"from": "function_call", "value": json.dumps(said if said[1:] else said[0])}
        names = {"user": "human", "assistant": "gpt", "tool": "observation"}
        return {"from": names[role], "value": said}

    own = [turn(*x) for x in turns if x[0] != "system"]
    return {"conversations": own, "system": dict(turns).get("system"), "tools": json.dumps(tools)}


def as_renamed_sharegpt(turns, tools):
    row = as_sharegpt(turns, tools)
    return {"messages": row.pop("conversations")} | row


def as_trl(turns, tools):
    *prompt, reply = (row := as_transformers(turns, tools)).pop("messages")
    return row | {"prompt": prompt, "completion": [reply]}


def as_trl_of_sharegpt(turns, tools):
    *prompt, reply = as_sharegpt([x for x in turns if x[0] != "system"], tools)["conversations"]
    system = [{"from": role, "value": said} for role, said in turns if role == "system"]
    return {"prompt": system + prompt, "completion": [reply], "tools": json.dumps(tools)}


def as_cells(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(rows[0])
        for row in rows:
            cells = (x if isinstance(x, str | None) else json.dumps(x) for x in row.values())
            csv.writer(file).writerow(cells)
    return path


def in_json_columns(rows):
    """As `datasets` stores Json() and List(Json())."""

    def column(name):
        values = [row[name] for row in rows]
        if name == "tools":
            return pa.array([x and json.dumps(x) for x in values], pa.json_())
        if name == "system":
            return pa.array(values, pa.string())
        texts = pa.array([list(map(json.dumps, x)) for x in values])
        return pa.ListArray.from_arrays(texts.offsets, texts.values.cast(pa.json_()))

    rows = [row | {"tools": row["tools"] or None} for row in rows]
    return pa.table({name: column(name) for name in rows[0]})


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.thorough) for x in range(1, 8))]
)
def test_every_dialect_in_every_format_has_the_same_ids(server, llama, tmp_path, seed):
    draw, folder = random.Random(seed), Folder(tmp_path, server)
    chats = [random_chat(draw, list(KEYS)), *(random_chat(draw) for _ in range(7))]
    completing = as_trl, as_trl_of_sharegpt
    for dialect in as_transformers, as_openai, as_sharegpt, as_renamed_sharegpt, *completing:
        rows = [dialect(*chat) for chat in chats]
        right = [expected(llama, *chat, last_only=dialect in completing) for chat in chats]
        files = [
            write(tmp_path / "x.jsonl", rows),
            write(tmp_path / "x.json", json.dumps(rows, indent=1).encode()),
            as_cells(tmp_path / "x.csv", rows),
            *(write(tmp_path / f"padded.{x}", rows) for x in ("parquet", "arrow")),
            *(write(tmp_path / f"json.{x}", in_json_columns(rows)) for x in ("parquet", "arrow")),
        ]
        replies = {file.name: folder.run("score", file).rows for file in files}
        replies["route"] = server.score(*rows, path="/score/text")["results"]
        for name, results in replies.items():
            found = [(x["continuation_ids"], x["prompt_tokens"], x["sum"]) for x in results]
            assert found == right, (dialect.__name__, name)


def test_a_null_that_was_written_is_scored_and_padding_is_not(server, llama, template, tmp_path):
    calls = {"port": "Oban"}, {"route": "A1"}, {"port": None}
    chats = [([("user", "Hi"), ("assistant", [{"name": "f", "arguments": x}])], []) for x in calls]
    rows, folder = [as_transformers(*chat) for chat in chats], Folder(tmp_path, server)
    right = [expected(llama, *chat, last_only=False)[2] for chat in chats]
    exact = write(tmp_path / "json.parquet", in_json_columns(rows))
    assert [x["sum"] for x in folder.run("score", exact).rows] == right
    padded = write(tmp_path / "x.parquet", [{"chat": x["messages"]} for x in rows[:2]])
    for flags in ["--column=messages=chat"], ["--template=messages={{ chat }}"]:
        assert [x["sum"] for x in folder.run("score", padded, *flags).rows] == right[:2]
    with RayScorer(llama, "score", chat_template=template, threads=1) as scorer:
        assert scorer(pa.Table.from_pylist(rows[:2]))["sum"].to_pylist() == right[:2]


def test_a_completion_of_text_is_the_continuation_unless_there_is_one(server, tmp_path):
    folder, row = Folder(tmp_path, server), {"prompt": "Hi", "completion": " yes"}
    for file in write(tmp_path / "x.jsonl", [row]), as_cells(tmp_path / "x.csv", [row]):
        assert folder.run("score", file).rows[0]["tokens"] == [" yes"]
        [result] = folder.run("score", file, "--continuation", " Paris").rows
        assert (result["tokens"], result["completion"]) == ([" Paris"], " yes")


def test_a_template_from_a_file_makes_another_model(server, llama, tmp_path):
    with Client(server.url()) as given, Client(model=llama, threads=1) as own:
        stats = (x.score_batch([{"prompt": "a", "continuation": "b"}]).stats for x in (given, own))
        assert len({x.model_fingerprint for x in stats}) == 2
    faults = {b"{% if %}": "cannot be read", b'{"chat_template": "messages"}': "must be a Jinja"}
    for source, cause in faults.items():
        flags = "--model", llama, "--chat-template", write(tmp_path / "x.jinja", source)
        assert cause in run("generate", "Hi", *flags)[1]
    assert "nowhere" in run("generate", "Hi", "--model", llama, "--chat-template=nowhere")[1]
