"""Tools, typed parts and reasoning, and which of a folder's templates renders them."""

import json
import re

import pytest

from logitree_nodes import InputError, ModelError
from logitree_nodes.builds.identity import identify
from logitree_nodes.builds.tokens import write_tokenizer
from logitree_nodes.models.checkpoint import Checkpoint
from logitree_nodes.runtime.card import Card
from logitree_nodes.runtime.turns import finish
from logitree_nodes.text.parts import Part
from logitree_nodes.text.prompts import PromptReader
from tests.support import tokenizers
from tests.support.chats import (
    ASKED,
    FOR_LISTS,
    FOR_NULLS,
    FOR_PARTS_ONLY,
    FOR_STRINGS,
    RESULT,
    TAGGED,
    TOOLS,
    called,
    typed,
    write_files,
)
from tests.support.checkpoints import TEMPLATE

THOUGHT = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]}
EMPTY = {"role": "user", "content": ""}
NAMED = [{"name": name, "template": name[0]} for name in ("default", "tool_use", "rag")]
FOR_TOOLS = "additional_chat_templates/tool_use.jinja"


def parts(card, *messages, **variables):
    if isinstance(card, str):
        card = Card(
            vocabulary=1,
            context=1,
            chat_template=card,
            special_tokens={"eos_token": "."} if "<calls>" in card else {},
        )
    chat = json.dumps(variables | {"messages": messages}).encode()
    return [x for x in finish(PromptReader(card).read({"messages": chat})) if x.content]


def text(card, *messages, **variables):
    [part] = parts(card, *messages, **variables)
    return part.content


def card_of(folder, files):
    tokenizers.byte_level().save(str(folder / "tokenizer.json"))
    (target := folder / "built").mkdir()
    return write_tokenizer(Checkpoint(write_files(folder, files)), target)


@pytest.mark.parametrize("arguments", [{"at": 1.0}, '{"at": 1.0}'])
def test_a_call_with_its_reasoning_and_its_result(arguments):
    found = text(FOR_STRINGS, ASKED, called(arguments), RESULT | {"tool_calls": None}, tools=[])
    assert found == "[user] Sail? [assistant](Hm)tide:at=1.0[tool]High[assistant]"


def test_a_developer_is_the_system_unless_the_template_names_one():
    chat = {"role": "developer", "content": "In French"}, ASKED
    assert text(TAGGED, *chat) == "[system]In French.[user] Sail? .[assistant]"
    assert text(TEMPLATE, *chat).startswith("[system]In French")
    assert text(TAGGED.replace("'system'", "'developer'"), *chat).startswith("[developer]In French")


def test_a_string_is_a_text_part_for_a_template_that_wants_parts():
    chat = {"role": "system", "content": "Be brief"}, ASKED, typed("assistant", "At ", "noon")
    assert text(FOR_PARTS_ONLY, *chat) == "[system]Be brief[user] Sail? [assistant]At noon"
    spans = {"role": "user", "content": ["a", {"text": "b", "isolated": True}]}
    assert parts(FOR_PARTS_ONLY, spans)[1:3] == [Part("a"), Part("b", True)]
    mixed = FOR_PARTS_ONLY.replace("]{{ ':'", "]{{ '' + m.content if loop.first }}{{ ':'")
    assert text(mixed, *chat) == text(FOR_PARTS_ONLY, *chat)


CALL = {"name": "tide", "arguments": {"port": "Oban"}}


@pytest.mark.parametrize(
    "message",
    [
        called({"port": "Oban"}),
        called('{"port":"Oban"}'),
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "assistant", "content": "", "tool_calls": json.dumps([{"function": CALL}])},
        {"role": "assistant", "function_call": CALL | {"arguments": '{"port": "Oban"}'}},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"role": "function_call", "content": json.dumps([CALL])},
        {"from": "function_call", "value": '{"name": "tide", "parameters": {"port": "Oban"}}'},
    ],
)
@pytest.mark.parametrize("result", [RESULT, {"from": "observation", "value": "High"}])
def test_a_call_in_any_dialect(message, result):
    expected = '[assistant]<calls>tide{"port": "Oban"}</calls>.[tool]High.[assistant]'
    assert text(TAGGED, message, result) == expected
    found = text(FOR_NULLS, message, result).replace(": ", ":")
    assert found == '[assistant]function:tide{"port":"Oban"}[tool]High[assistant]'


def test_openais_older_words_stay_for_a_template_that_has_them():
    chat = (
        {"role": "assistant", "content": "", "function_call": CALL},
        RESULT | {"role": "function"},
    )
    body = "{{ m.function_call.name if m.function_call }}{{ m.content if m.role == 'function' }}"
    assert text(f"{{% for m in messages %}}{body}{{% endfor %}}", *chat) == "tideHigh"
    assert "[tool]High" in text(TAGGED, *chat)


def test_a_refusal_is_what_the_assistant_said():
    assert "[assistant]No." in text(TAGGED, {"role": "assistant", "refusal": "No"}, ASKED)


def test_empty_lists_are_no_calls_and_no_tools():
    said = {"role": "assistant", "content": "Yes", "tool_calls": []}
    assert text(TAGGED, said, ASKED, tools=[]) == "[assistant]Yes.[user] Sail? .[assistant]"


@pytest.mark.parametrize(
    ("source", "messages", "variables", "lost"),
    [
        (TAGGED, [ASKED, ASKED | {"role": "critic"}], {}, "messages[1], of the role 'critic'"),
        (TAGGED, [typed("User", "a")], {}, "messages[0], of the role 'User'"),
        ("{{ messages[0].content }}", [ASKED, ASKED], {}, "messages[1]"),
        ("{{ messages[0].content }}", [ASKED, RESULT | {"content": {"m": 2}}], {}, "messages[1]"),
        (TEMPLATE, [ASKED], {"tools": TOOLS}, "tools[0]"),
        (TEMPLATE, [ASKED], {"tools": [{"type": "code_interpreter"}]}, "tools[0]"),
        (TEMPLATE, [ASKED | {"tool_calls": [{"custom": {"name": "a"}}]}], {}, "messages[0].tool"),
        (
            "{{ messages[0].tool_calls[0].function.name }}",
            [ASKED | {"tool_calls": [CALL]}],
            {},
            "m",
        ),
        ("{{ tools[0] }}{{ messages }}", [ASKED], {"tools": TOOLS * 2}, "tools[1]"),
        (FOR_NULLS, [called({}) | {"content": "Hm"}, RESULT], {}, "messages[0].tool_calls[0]"),
        *(
            (
                TEMPLATE.replace("m.content | trim", "'' + m.content"),
                [called({}) | {"content": content}, RESULT],
                {},
                "messages[0].tool_calls[0]",
            )
            for content in (None, "")
        ),
    ],
)
def test_what_leaves_no_trace_is_named(source, messages, variables, lost):
    with pytest.raises(InputError, match=f"leaves out {re.escape(lost)}.* --chat-template"):
        parts(source, *messages, **variables)


def test_arguments_stay_text_for_a_template_that_takes_them_so():
    source = "{{ messages[0].tool_calls[0].function.arguments }}{{ messages[1].content }}"
    assert text(source, called('{"at":1}'), RESULT) == '{"at":1}High'
    assert text(source, called({"at": "é"}), RESULT) == '{"at": "é"}High'


@pytest.mark.parametrize("result", [{"at": 1}, [{"at": 1}, {"at": 2}]])
def test_a_tools_result_may_be_data(result):
    found = text("{{ messages[0].content | tojson }}", RESULT | {"content": result})
    assert json.loads(found) == result


@pytest.mark.parametrize(
    "content",
    [
        "m.content",
        "'' + m.content",
        "m.content if m.content is string",
        "m.content if m.content is string else m.content | tojson",
        "m.content if m.content is string else m.content[0].text",
    ],
)
def test_typed_parts_are_joined_for_a_template_that_would_spoil_them(content):
    source = "{% for m in messages %}<{{ CONTENT }}>{% endfor %}".replace("CONTENT", content)
    assert text(source, typed("user", "a ", "b"), typed("critic", "c")) == "<a b><c>"


def test_a_template_reads_the_lists_of_some_roles_beside_spans():
    spans = {"role": "user", "content": [{"type": "text", "text": "d", "isolated": True}]}
    first, *rest = parts(FOR_LISTS, typed("user", "a ", "b"), THOUGHT, typed("tool", *"ce"), spans)
    assert first.content.endswith("\n[user]a;b;\n[assistant](Hm);\n[tool]ce\n[user]")
    assert rest == [Part("d", True), Part("\n[assistant]")]


def test_where_an_open_message_ends():
    assert text(FOR_LISTS, typed("assistant", "a", "b")).endswith("[assistant]a;b")
    assert text(FOR_LISTS, THOUGHT).endswith("[assistant](Hm);")
    thought = {"role": "assistant", "reasoning": "Hm"}
    for source, ending in (FOR_STRINGS, "[assistant](Hm"), (FOR_LISTS, "[assistant]Hm"):
        assert text(source, thought, continue_final_message="reasoning").endswith(ending)


@pytest.mark.parametrize(
    ("messages", "variables", "cause"),
    [
        (
            [ASKED | {"tool_calls": [{"function": {"arguments": {"a": 1}}}]}],
            {},
            "call with no name",
        ),
        ([ASKED, THOUGHT], {}, r"messages\[1\].content .* thinking, .* reasoning_content"),
        ([called({})], {}, "has tool_calls, .* add_generation_prompt"),
        ([called("{"), RESULT], {}, "refuses these messages: .* mapping"),
        ([called({"a": 1})], {"continue_final_message": "tool_calls"}, "tool_calls is no text"),
        ([ASKED], {"continue_final_message": "name"}, "leaves out the last message's name"),
        ([ASKED], {"chat_template": "{{ 1 }}"}, "no chat template named .* one of default"),
        ([ASKED], {"sanitize_control_tokens": True}, "is not supported"),
        ([RESULT | {"content": [{"type": "image"}]}], {}, "image"),
        ([typed("user", *"a" * 40_000)] * 2, {}, "over 65536 parts"),
    ],
)
def test_what_cannot_be_rendered(messages, variables, cause):
    with pytest.raises(InputError, match=cause):
        parts(FOR_STRINGS, *messages, **variables)


@pytest.mark.parametrize("call", ["dict.update(messages[0], a=1)", "[] | tojson(default=range)"])
def test_the_sandboxs_own_names_lead_no_further(call):
    with pytest.raises(InputError, match="refuses"):
        parts(f"{{{{ {call} }}}}", ASKED)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "dt"),
        ({"chat_template.json": {"chat_template": "j"}}, "jj"),
        ({"chat_template.json": {"chat_template": "j"}, "chat_template.jinja": "f"}, "ff"),
        ({"chat_template.jinja": "f", FOR_TOOLS: "u"}, "fu"),
    ],
)
def test_the_template_without_tools_and_with_them(tmp_path, files, expected):
    card = card_of(tmp_path, files)
    assert text(card, EMPTY) + text(card, EMPTY, tools=[{}]) == expected


def test_a_template_is_picked_by_name(tmp_path):
    card = card_of(tmp_path, {"tokenizer_config.json": {"chat_template": NAMED[1:]}})
    assert text(card, EMPTY, tools=[], chat_template="rag") == "r"
    with pytest.raises(InputError, match=r"named 'default': .* one of tool_use, rag"):
        text(card, ASKED)


@pytest.mark.parametrize("name", ["chat_template.json", FOR_TOOLS])
def test_a_changed_template_is_another_build(tmp_path, name):
    seen = {identify(write_files(tmp_path, {name: x}), [], "float32").fingerprint for x in "ab"}
    assert len(seen) == 2


def test_the_end_of_a_model_beside_a_vision_tower(tmp_path):
    config = {"bos_token_id": 3, "text_config": {"bos_token_id": 4, "eos_token_id": [5, 6]}}
    card = card_of(tmp_path, {"config.json": config})
    assert (card.bos_id, card.end_ids) == (3, (5, 6))


@pytest.mark.parametrize("name", ["tokenizer.model", "tekken.json"])
def test_a_tokenizer_in_another_format(tmp_path, name):
    with pytest.raises(ModelError, match=f"{name} .*not read: copy .* base model"):
        write_tokenizer(Checkpoint(write_files(tmp_path, {name: ""})), tmp_path)
