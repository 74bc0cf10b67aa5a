"""Loading, swapping and unloading, on nodes that have nothing to do with language."""

import asyncio
import shutil
import threading
from functools import wraps

import numpy as np
import pytest

from logitree import InvalidRequestError, NotFoundError
from logitree_nodes import Request
from logitree_server.host.repository import Repository
from tests.support.repositories import ensemble, node

X = {"x": np.zeros((1, 1), np.float32)}
OF_A_BUILD = 'parameters { key: "model_dir" value { string_value: "." } }\n'
WAIT = """
(folder.parents[1] / ".began").touch()
while not (folder.parents[1] / ".go").exists():
    time.sleep(0.005)
"""


def on_a_loop(test):
    @wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 120))

    return run


def edit(root, name, old, new):
    path = root / name / "1/model.py"
    path.write_text(path.read_text().replace(old, new))


async def value(catalog, name, **parameters):
    return (await catalog.find(name).infer(Request(X, parameters)))["y"].item()


async def until(is_done):
    while not is_done():
        await asyncio.sleep(0.005)


async def states(repository):
    return {entry.name: entry.state for entry in await repository.index()}


def threads(name):
    return sum(thread.name == name for thread in threading.enumerate())


@pytest.mark.parametrize("outer", ["ensemble", "caller"])
@on_a_loop
async def test_a_running_call_ends_on_the_models_that_it_began_on(tmp_path, outer):
    node(tmp_path, "last", 'return {"y": x + 10}', OF_A_BUILD)
    if outer == "ensemble":
        node(tmp_path, "first", WAIT + 'return {"y": x + 1}', OF_A_BUILD)
        ensemble(tmp_path, "outer", ("first", "x", "t"), ("last", "t", "y"))
    else:
        body = WAIT + 'return self.setup.call("last", {"x": x + 1}, ["y"])'
        node(tmp_path, "outer", body, OF_A_BUILD)
    with Repository(tmp_path, control=True) as repository:
        running = asyncio.create_task(value(repository, "outer"))
        await until((tmp_path / ".began").exists)
        for old, new in (1, 2), (2, 3):
            edit(tmp_path, "first" if outer == "ensemble" else "outer", f"x + {old}", f"x + {new}")
            edit(tmp_path, "last", f"x + {old}0", f"x + {new}0")
            await repository.load("last")  # And with it, all that read the same build.
        during = threads("last")
        (tmp_path / ".go").touch()
        assert (await running, await value(repository, "outer"), during) == (11, 33, 2)
        await until(lambda: threads("last") == 1)


@on_a_loop
async def test_an_unloaded_node_keeps_a_callee_that_is_swapped_later(tmp_path):
    node(tmp_path, "inner")
    callee = 'parameters { key: "inner_model" value { string_value: "inner" } }'
    node(tmp_path, "outer", WAIT + 'return self.setup.call("inner", {"x": x}, ["y"])', callee)
    with Repository(tmp_path, control=True) as repository:
        running = asyncio.create_task(value(repository, "outer"))
        await until((tmp_path / ".began").exists)
        await repository.unload("outer")
        edit(tmp_path, "inner", "x + 1", "x + 2")
        await repository.load("inner")
        during = await states(repository)
        (tmp_path / ".go").touch()
        assert (await running, during) == (1, {"inner": "READY", "outer": "UNLOADING"})


@on_a_loop
async def test_a_hold_keeps_its_models_and_a_stale_name_reaches_the_new_one(tmp_path):
    node(tmp_path, "add")
    with Repository(tmp_path, control=True) as repository:
        found = repository.find("add")
        repository.limit_streams(7)
        with repository.hold(None) as held:
            edit(tmp_path, "add", "x + 1", "x + 2")
            await repository.load("add")
            assert (await value(held, "add"), await value(repository, "add")) == (1, 2)
        await until(lambda: threads("add") == 1)
        assert (await found.infer(Request(X)))["y"].item() == 2
        assert repository.find("add").max_streams == 7


@on_a_loop
async def test_a_sequence_ends_on_the_model_that_it_began_on(tmp_path):
    body = """
    state = request.sequence.state
    state["sum"] = state.get("sum", 0) + 1
    return {"y": x + state["sum"]}
    """
    batching = "sequence_batching { max_sequence_idle_microseconds: 100000000 }"
    node(tmp_path, "count", body, batching)
    with Repository(tmp_path, control=True) as repository:

        async def step(name, **flags):
            marks = {f"sequence_{flag}": True for flag in flags}
            return await value(repository, "count", sequence_id=name, **marks)

        assert [await step(1, start=1), await step(2, start=1)] == [1, 1]
        for old, new in (1, 10), (10, 100):
            edit(tmp_path, "count", f"+ {old}\n", f"+ {new}\n")
            await repository.load("count")
        assert [await step(1), await step(2, start=1), await step(2)] == [2, 100, 200]
        assert (threads("count"), await step(1, end=1)) == (2, 3)
        await until(lambda: threads("count") == 1)


@on_a_loop
async def test_a_load_that_fails_changes_nothing_and_leaves_nothing(tmp_path):
    for name in "one", "two":
        node(tmp_path, name, config=OF_A_BUILD)
    ensemble(tmp_path, "both", ("one", "x", "t"), ("two", "t", "y"))
    with Repository(tmp_path, control=True) as repository:
        edit(tmp_path, "one", "x + 1", "x + 5")
        faults = {
            "raise SystemExit": "calls sys.exit",
            "open(__file__, 'a').write('#')": "'two': its files changed meanwhile",
        }
        sound = (path := tmp_path / "two/1/model.py").read_text()
        for fault, cause in faults.items():
            path.write_text(sound + fault)
            with pytest.raises(InvalidRequestError, match=cause):
                await repository.load("both")
        path.unlink()
        with pytest.raises(InvalidRequestError, match=r"'two': two/1/model\.py is missing"):
            await repository.load("both")
        assert (await value(repository, "both"), threads("one"), threads("two")) == (2, 1, 1)
        assert set((await states(repository)).values()) == {"READY"}


@on_a_loop
async def test_calls_go_on_during_a_load_and_an_unchanged_model_stays(tmp_path):
    node(tmp_path, "add")
    with Repository(tmp_path, control=True) as repository:
        before, path = repository.find("add"), node(tmp_path, "slow") / "model.py"
        path.write_text(f"{path.read_text()}from pathlib import Path\n")
        path.write_text(f"{path.read_text()}folder = Path(__file__).parent{WAIT}")
        loading = asyncio.create_task(repository.load("slow"))
        await until((tmp_path / ".began").exists)
        assert (await value(repository, "add"), (await states(repository))["slow"]) == (1, "")
        (tmp_path / ".go").touch()
        await asyncio.gather(loading, repository.load("add"))
        assert await value(repository, "slow") == 1 and repository.find("add") is before


@on_a_loop
async def test_a_swap_takes_a_new_version_and_the_files_beside_the_node(tmp_path):
    folder = node(tmp_path, "add", 'return {"y": x + beside_add.N}')
    edit(tmp_path, "add", "import time", "import beside_add")
    (folder / "beside_add.py").write_text("N = 1")
    with Repository(tmp_path, control=True) as repository:
        (shutil.copytree(folder, folder.with_name("2")) / "beside_add.py").write_text("N = 20")
        await repository.load("add")
        assert (await value(repository, "add"), repository.find("add").version) == (20, "2")


@on_a_loop
async def test_unloading_follows_triton(tmp_path):
    """Each of these states is what Triton 2.51 showed after the same calls."""
    for name in "add", "mul":
        node(tmp_path, name)
    ensemble(tmp_path, "one", ("add", "x", "y"))
    ensemble(tmp_path, "two", ("add", "x", "t"), ("mul", "t", "y"))
    with Repository(tmp_path, control=True) as repository:
        for change, name, ready in [
            ("with dependents", "two", "add mul one"),  # Those were asked for, at the start.
            ("load", "two", "add mul one two"),
            ("unload", "add", "mul"),
            ("load", "add", "add mul one two"),
            ("unload", "nothing", "add mul one two"),
            *[("unload", x, None) for x in ("one", "two", "add", "mul")],
            ("load", "two", "add mul two"),
            ("load", "one", "add mul one two"),
            ("with dependents", "two", "add one"),
            ("unload", "one", "add"),
        ]:
            unloading = {"dependents": change == "with dependents"}
            await (
                repository.load(name) if change == "load" else repository.unload(name, **unloading)
            )
            assert ready is None or list(repository.models) == ready.split()
        assert list((await states(repository)).values()) == ["READY", *["UNAVAILABLE"] * 3]
        assert threads("mul") == 0


@on_a_loop
async def test_a_name_is_never_a_path(tmp_path):
    node(root := tmp_path / "root", "add")
    node(tmp_path, "outside")
    node(root, ".hidden")
    (root / "add/link").symlink_to(tmp_path / "outside")
    with Repository(root, control=True) as repository:
        ensemble(root, "steps", ("../outside", "x", "y"))
        paths = "", "..", "../outside", str(tmp_path / "outside"), "add/link", "add\0", ".hidden"
        for name in *paths, "x" * 5000, "steps":
            with pytest.raises((InvalidRequestError, NotFoundError), match="not in the"):
                await repository.load(name)
        assert list(repository.models) == ["add"]
