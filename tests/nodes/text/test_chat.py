import random

import pytest

from logitree_nodes import InputError
from logitree_nodes.runtime.turns import finish
from logitree_nodes.text.chat import chat_parts
from logitree_nodes.text.dialects import standard_chat
from logitree_nodes.text.parts import Part
from logitree_nodes.text.template import ChatTemplate

LOOP = "{%% for m in messages %%}<{{ m.role }}>%s{%% endfor %%}"
ENDING = "{% if add_generation_prompt %}<assistant>{% endif %}"


def parts(messages, content="{{ m.content }}.", source=None):
    template = ChatTemplate(source or LOOP % content + ENDING, {"bos_token": "<s>"})
    return [
        part
        for part in finish(chat_parts(standard_chat(messages), template.render))
        if part.content
    ]


def user(*content):
    return {"role": "user", "content": list(content)}


def isolated(text):
    return {"text": text, "isolated": True}


def test_the_span_is_the_right_one_when_its_text_is_in_the_system_prompt_too():
    messages = [{"role": "system", "content": "the log"}, user(isolated("the log"), "the log")]
    assert parts(messages) == [
        Part("<system>the log.<user>"),
        Part("the log", True),
        Part("the log"),
        Part(".<assistant>"),
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content }}", [" a\n", "b "]),
        ("{{ m.content | trim }}", ["a\n", "b"]),
        ("{{ m.content | upper }}", [" A\n", "B "]),
        ("{{ m.content | tojson }}", [" a\\n", "b "]),
        ("{{ m.content }}|{{ m.content.strip() }}", [" a\n", "b ", "a\n", "b"]),
        ("{% generation %}{{ m.content }}{% endgeneration %}", [" a\n", "b "]),
    ],
)
def test_parts_follow_what_the_template_does_to_them(content, expected):
    found = parts([user(isolated(" a\n"), isolated("b "))], content)
    assert [part.content for part in found if part.isolated] == expected


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_join_to_the_text_of_a_message_without_parts(seed):
    draw = random.Random(seed)
    texts = ["".join(draw.choices(" \n01a{%é", k=draw.randint(0, 4))) + "x" for _ in range(4)]
    texts[-1] += draw.choice(["", " ", "\n\n"])
    found = parts([user(*map(isolated, texts))], "\n{{ m.content | trim }}\n.")
    assert (
        "".join(part.content for part in found) == f"<user>\n{''.join(texts).strip()}\n.<assistant>"
    )
    assert [p.content.strip() for p in found if p.isolated] == [text.strip() for text in texts]


def test_white_space_at_the_ends_of_a_message():
    message = user("\n", isolated(" a "), " ", isolated("\n"))
    kept = [Part("\n"), Part(" a ", True), Part(" "), Part("\n", True)]
    assert parts([message])[1:-1] == kept
    assert parts([message], "{{ m.content | trim }}")[1:-1] == [Part("a", True)]
    assert parts([user(" ")], "{{ m.content | trim }}") == [Part("<user><assistant>")]


def test_ids_go_through_the_template():
    found = parts([user({"ids": [5, 6.0], "isolated": True}, {"type": "text", "text": "a"})])
    assert found == [Part("<user>"), Part([5, 6], True), Part("a"), Part(".<assistant>")]


def test_a_last_message_of_the_assistant_goes_on():
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    assert parts(messages) == [Part("<user>Hi.<assistant>Well,")]
    closed = {"messages": messages, "add_generation_prompt": False}
    assert parts(closed) == [Part("<user>Hi.<assistant>Well,.")]


def test_a_template_gets_its_variables_and_users_text_is_not_one():
    chat = {"messages": [{"role": "user", "content": "{{ 1 + 1 }}", "name": "n"}], "mood": "dry"}
    source = "{{ bos_token }}{{ mood }} {{ messages[0].name }} {{ messages[0].content }}"
    assert parts(chat, source=source) == [Part("<s>dry n {{ 1 + 1 }}")]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(__html__=range) }}", "may not hold"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for n in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "writes over"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "cannot be read"),
        ("{{ messages[0].content.split('b')[-1] }}", "rewrites a message across its parts"),
    ],
)
def test_a_template_that_fails_or_oversteps(source, cause):
    with pytest.raises(InputError, match=cause):
        parts([user(isolated("abc"))], source=source)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "messages is empty"),
        ("Hi", "messages: Expected `array`"),
        ([{"content": "Hi"}], r"messages\[0\]: .* `role`"),
        ([user({"text": "a", "isolate": True})], r"content\[0\]: .* unknown field `isolate`"),
        ([user({"text": "a", "ids": [1]})], "either text or ids"),
        ([user({"ids": [1.5]})], r"ids\[0\] is 1.5"),
        ([user({"type": "image_url"})], "image_url"),
        ([user(*"a" * 40_000)] * 2, "over 65536 parts"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(InputError, match=cause):
        parts(messages)
