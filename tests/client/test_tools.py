"""Tools and the template's variables reach it from every call that takes messages."""

import csv
import json

import pytest

from logitree import Client, InvalidRequestError
from logitree_cli.main import main
from tests.support import checkpoints, servers
from tests.support.chats import FOR_STRINGS, TOOLS, called, typed, write_files

CHAT = [typed("user", "Sa", "il?"), called({"at": 1}), {"role": "tool", "content": [{"h": 2}]}]
OPTIONS = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
TEXT = (
    f"<s>{json.dumps(TOOLS, ensure_ascii=False)}[user]Sail?</s>[assistant](Hm)tide:at=1</s>"
    "[tool][{'h': 2}]</s>[assistant]()"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = checkpoints.write_llama(tmp_path_factory.mktemp("tools"))
    with servers.embedded(write_files(folder, {"chat_template.jinja": FOR_STRINGS})) as running:
        yield running


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_through_the_client(served, protocol):
    with Client(served.url(protocol)) as client:
        assert client.score(CHAT, " yes", **OPTIONS) == client.score(TEXT, " yes")
        assert client.choose(CHAT, ["a", "b"], **OPTIONS) == client.choose(TEXT, ["a", "b"])
        expected = client.generate(TEXT, seed=1).tokens
        assert client.generate(CHAT, seed=1, **OPTIONS).tokens == expected
        assert client.lazy_generate(CHAT, seed=1, **OPTIONS).result().tokens == expected


def test_as_json(served):
    rows = {"messages": CHAT, **OPTIONS}, {"prompt": TEXT}
    ours, plain = (served.score(x | {"continuation": "a"}, path="/score/text") for x in rows)
    assert ours["results"] == plain["results"] and not ours.get("ignored_fields")
    chat = {"messages": CHAT, "tools": TOOLS, "enable_thinking": False}
    ours, plain = (
        served.post("/v2/models/generate/generate", json=body | {"seed": 1}).json()["text_output"]
        for body in ({"messages": chat}, {"text_input": TEXT})
    )
    assert ours == plain


def test_in_files_where_tools_may_be_text_or_a_column_like_any_other(served, tmp_path, capsys):
    row = {"messages": CHAT, **OPTIONS}
    (tmp_path / "chat.jsonl").write_text(json.dumps(row | {"tools": json.dumps(TOOLS)}))
    tables = {"chat.csv": [row, map(json.dumps, row.values())]}
    tables["text.csv"] = [["prompt", "Tools"], [TEXT, "a hammer"]]
    for name, cells in tables.items():
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows(cells)
    for name in "chat.jsonl", *tables:
        assert not main(["score", str(tmp_path / name), "--url", served.url(), "--continuation=a"])
    *chats, plain = map(json.loads, capsys.readouterr().out.splitlines())
    assert [chat["sum"] for chat in chats] == [plain["sum"]] * 2
    assert plain["Tools"] == "a hammer"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": ["tide"]}, "tools must be a list of objects"),
        ({"tools": "tide"}, "tools must be a list of objects"),
        ({"tools": [], "chat_template_kwargs": {"tools": []}}, "send tools once"),
    ],
)
def test_bad_tools(served, options, cause):
    with Client(served.url()) as client, pytest.raises(InvalidRequestError, match=cause):
        client.score(CHAT, "a", **options)
