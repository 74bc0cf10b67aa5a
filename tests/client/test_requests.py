"""What follows from a request's declaration."""

import enum
import json
import pickle

import httpx
import numpy as np
import pytest

from logitree import Client, InvalidRequestError
from logitree.core.fields import declared
from logitree.core.generation import GenerationOptions, GenerationRequest
from logitree.core.routes import ROUTES
from logitree.core.routes.choose import ChoiceOptions, ChoiceRequest
from logitree.core.routes.perplexity import PerplexityOptions, PerplexityRequest
from logitree.core.routes.score import IdsRequest, ScoreOptions, TextRequest
from logitree_cli.commands.flags import parse

each_route = pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)


def just_outside(kind):
    """For each bound that it declares, a value that breaks it."""
    for name, field in declared(kind).items():
        info = field.types[0]
        for bound, step in ("gt", 0), ("ge", -1), ("le", 1):
            if (limit := getattr(info, bound, None)) is not None:
                yield name, limit + step
        if getattr(info, "min_length", None):
            yield name, "" if field.takes_text else []
        if hasattr(info, "values"):
            yield name, "another"


def post(server, model, route, *requests):
    other = {"against": model.name} if route.model == "divergence" else {}
    return server.post(route.path, json={"requests": requests} | other)


@each_route
def test_every_declared_bound_is_enforced(front, llama, route):
    example = json.loads(route.example)
    assert post(front, llama, route, example).status_code == 200
    for name, value in (cases := list(just_outside(route.request))):
        reply = post(front, llama, route, example, example | {name: value})
        assert reply.status_code == 400 and reply.json()["error"].startswith(f"request 1: {name}")
    assert cases


def test_every_declared_bound_of_a_generation_is_enforced(server):
    with Client(server.url("grpc")) as client:
        for name, value in (cases := list(just_outside(GenerationRequest))):
            with pytest.raises(InvalidRequestError, match=name):
                client.generate("Hi", **{name: value})
    assert cases


@each_route
def test_an_option_may_be_null_as_the_description_says(server, llama, route):
    schemas = httpx.get(f"{server.url()}/openapi.json").json()["components"]["schemas"]
    schema, example = schemas[route.request.__name__], json.loads(route.example)
    options = schema["properties"].keys() - example
    for name in options:
        own = schema["properties"][name]
        assert {"type": "null"} in own.get("anyOf", ()) or own.keys() <= {"description", "default"}
    plain, nulls = post(server, llama, route, example, dict.fromkeys(options) | example).json()[
        "results"
    ]
    assert nulls == plain | {"i": 1, "key": None}


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        (TextRequest, ScoreOptions),
        (ChoiceRequest, ChoiceOptions),
        (PerplexityRequest, PerplexityOptions),
        (GenerationRequest, GenerationOptions),
    ],
)
def test_type_checkers_know_every_option(kind, keywords):
    positional = {"key", *sum(kind.required(), ())}
    of_ids = (
        declared(IdsRequest).keys() - {*positional, "prompt_ids", "continuation_ids"}
        if kind is TextRequest
        else set()
    )
    assert keywords.__annotations__.keys() == declared(kind).keys() - positional | of_ids


def test_values_as_python_programs_have_them():
    method, top = enum.StrEnum("Method", ["pmi"]), enum.IntEnum("Top", ["one"])
    ids = {"prompt_ids": (np.int32(1), 2.0), "continuation_ids": np.array([3])}
    request = IdsRequest.parse(ids | {"top_k": top.one, "temperature": np.float32(2)})
    assert (list(request.prompt_ids), request.top_k, request.temperature) == ([1, 2], 1, 2.0)
    choice = {"prompt": np.str_("a"), "choices": [np.str_("b")], "method": method.pmi}
    assert ChoiceRequest.parse(choice) == ChoiceRequest(prompt="a", choices=["b"], method="pmi")
    with pytest.raises(InvalidRequestError, match="choices must be a list"):
        ChoiceRequest.parse(choice | {"choices": {"a", "b"}})


def test_a_result_holds_none_of_the_callers_objects(server):
    with Client(server.url()) as client:
        assert type(client.choose("a", list(np.array([" a", " b"]))).choice) is str


@pytest.mark.parametrize("name", ["text", "cache", "window", "cache_salt"])
def test_half_a_character_is_refused_in_any_field(name):
    with pytest.raises(InvalidRequestError, match=name):
        PerplexityRequest.parse({"text": "a", name: "\ud800"})


def test_an_index_is_never_read_from_the_users_text():
    assert InvalidRequestError("request 3: from a prompt").index is None
    copy = pickle.loads(pickle.dumps(InvalidRequestError.about(3, "request 4: no")))
    assert (copy.index, copy.cause) == (3, "request 4: no")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("score", "prompt continuation temperature top_k"),
        ("choose", "prompt choices method"),
        ("perplexity", "text window stride"),
        ("generate", "prompt max_tokens temperature top_k top_p seed stop"),
    ],
)
def test_flags_keep_the_order_on_which_unfinished_files_depend(command, flags):
    words = [f"--{x.replace('_', '-')}={'sum' if x == 'method' else 1}" for x in flags.split()]
    assert list(parse([command, "--model=m", *reversed(words)]).fields) == flags.split()
