"""Loads every model of a repository, and on request loads, swaps and unloads them."""

import asyncio
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

from logitree.core.errors import InvalidRequestError
from logitree_nodes import ModelError, Request, Tensors
from logitree_server.host import changes
from logitree_server.host.agreement import check_agreement
from logitree_server.host.catalog import Catalog, Entry
from logitree_server.host.heap import give_back_memory, share_arenas
from logitree_server.host.hosted import USERS, Hosted
from logitree_server.host.lineup import Lineup
from logitree_server.host.pending_load import PendingLoad, Workshop, cache_parts, naming_model
from logitree_server.host.retirement import Retirement
from logitree_server.host.sources import Folder, Source, Sources
from logitree_server.host.worker import Worker

_log = logging.getLogger(__name__)

_FOLDERS = re.compile(r"(?<![\w./])/(?:[^\s/]+/)+")  # Of an absolute path. They are for the log.


class Repository(Catalog):
    """`overrides` replace the value of a parameter in every model that declares it. `builders`
    give language models by name, in place of the folder's own."""

    def __init__(
        self,
        folder: Path,
        overrides: Mapping[str, str] | None = None,
        *,
        builders: Mapping[str, Callable[[], Path]] | None = None,
        control: bool = False,
        text_processes: int = 0,
    ) -> None:
        super().__init__()
        if control:
            share_arenas()
        stored, self._uses = Folder(folder, overrides or {}), ExitStack()
        self._sources: Sources = Lineup(stored, builders, self._uses) if builders else stored
        self._control = ThreadPoolExecutor(1, "control") if control else None
        self._workshop = Workshop(self.find, swappable=control, processes=text_processes)
        self._retirement = Retirement(lambda name: cast(Hosted, self.find(name)))
        self._asked_for = set(self._sources.names())  # And not only for the sake of another.
        self._waiting: dict[str, Source] = {}  # For a model that they call to be loaded again.
        self._absent: dict[str, Entry] = {}
        self._changes = set[Future[None]]()
        try:
            self._start({*(overrides or ()), *(["model_dir"] if builders else ())})
        except BaseException:
            self.close()
            raise

    async def infer(self, model: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        return await self.find(model).infer(Request(inputs, outputs=outputs))

    @contextmanager
    def hold(self, name: str | None) -> Iterator[Catalog]:
        with ExitStack() as stack:
            with USERS:
                held = stack.enter_context(super().hold(name))
                _count_user(held, 1)
            stack.callback(_count_user, held, -1)
            yield held

    async def index(self) -> list[Entry]:
        """Without model control, a folder that came later cannot be loaded, and is not listed."""
        names = await asyncio.to_thread(self._sources.names) if self._control else []
        entries = {name: self._absent.get(name, Entry(name, "", "")) for name in names}
        for model in self._retirement.models:
            entries[model.name] = Entry(model.name, model.version, "UNLOADING")
        return list((entries | {entry.name: entry for entry in await super().index()}).values())

    async def load(self, name: str) -> None:
        if not self._control:
            return await super().load(name)
        return await self._wait_for(self._control.submit(self._load, name))

    async def unload(self, name: str, dependents: bool = False) -> None:
        if not self._control:
            return await super().unload(name, dependents)
        return await self._wait_for(self._control.submit(self._unload, name, dependents))

    @property
    def changing(self) -> bool:
        """A load or an unload is under way, which `close` would wait for."""
        return bool(self._changes)

    def close(self) -> None:
        if self._control:
            self._control.shutdown(cancel_futures=True)
        for model in self._hosted.values():
            model.close()
        self._retirement.close()
        self._workshop.close()
        self._uses.close()

    @property
    def _hosted(self) -> dict[str, Hosted]:
        return cast(dict[str, Hosted], self.models)

    @property
    def _loaded(self) -> dict[str, Source]:
        return {name: model.source for name, model in self._hosted.items()}

    async def _wait_for(self, change: Future[None]) -> None:
        """Changes run one at a time. One that has begun ends even if its caller leaves."""
        self._changes.add(change)
        change.add_done_callback(self._changes.discard)
        await asyncio.wrap_future(change)

    def _start(self, parameters: set[str]) -> None:
        sources = {}
        for name in self._sources.names():
            with naming_model(name):
                sources[name] = self._sources.read(name)
        self._make(sources)
        declared = {name for source in sources.values() for name in source.config.parameters}
        if unused := parameters - declared:
            raise ModelError(f"no model in {self._sources.folder} has the parameter {min(unused)}")

    def _load(self, name: str) -> None:
        try:
            return self._load_or_raise(name)
        except ModelError as error:
            cause = str(error)
        except SystemExit:
            cause = f"cannot load model {name!r}: a node's code calls sys.exit"
        _log.error("%s", cause)
        cause = _FOLDERS.sub("", cause.replace(f"{self._sources.folder}{os.sep}", ""))
        give_back_memory()  # Here, once the failure has let go of what was loaded so far.
        self._absent[name] = Entry(name, "", "UNAVAILABLE", cause)
        raise InvalidRequestError(cause)

    def _load_or_raise(self, name: str) -> None:
        load = changes.Load(self._sources, self._loaded, name)
        if fresh := load.fresh(self._waiting):
            check_agreement(self._loaded, fresh, load.families)
            self._make(fresh, lambda: load.check_unchanged(fresh))
            _log.info("Loaded %s", ", ".join(fresh))
        self._asked_for.update(load.asked)
        self._waiting = {name: x for name, x in self._waiting.items() if name not in fresh}

    def _make(self, fresh: Mapping[str, Source], check: Callable[[], None] = lambda: None) -> None:
        kept = {name: model for name, model in self._hosted.items() if name not in fresh}
        pending = PendingLoad(self._workshop, kept, fresh)
        try:
            pending.make_all()
            check()
        except BaseException:
            pending.discard()
            raise
        self._serve(pending.models)

    def _unload(self, name: str, dependents: bool) -> None:
        """As on Triton, a model that is not loaded is no error."""
        loaded = self._loaded
        known = {**self._waiting, **loaded}
        gone = {name} if name in known else set(changes.Families([], known).named(name, known))
        if dependents:
            gone |= changes.left_unused(known, gone, self._asked_for)
        lacking = changes.stranded(loaded, gone)
        self._asked_for -= gone
        self._waiting = {x: source for x, source in known.items() if x not in {*gone, *loaded}}
        self._waiting |= {x: loaded[x] for x in lacking}
        for x in gone & known.keys() | lacking.keys():
            reason = f"it needs {lacking[x]!r}, which is not loaded" if x in lacking else "unloaded"
            self._absent[x] = Entry(x, known[x].folder.name, "UNAVAILABLE", reason)
        self._serve({x: model for x, model in self._hosted.items() if x not in {*gone, *lacking}})
        _log.info("Unloaded %s", ", ".join(sorted({*gone, *lacking} & loaded.keys())) or "nothing")

    def _serve(self, models: dict[str, Hosted]) -> None:
        retired = {name: old for name, old in self._hosted.items() if models.get(name) is not old}
        with USERS:
            for earlier in self._retirement.models:
                if isinstance(earlier, Worker):
                    earlier.keep_callees(retired)
            for name, old in retired.items():
                if isinstance(old, Worker):
                    old.retire(retired, models.get(name))
            self._offer(models)
        parts = cache_parts(self._loaded)
        for name, model in models.items():
            if isinstance(model, Worker) and name in parts:
                model.set_parts(parts[name])
        self._retirement.add(retired.values())


def _count_user(held: Catalog, change: int) -> None:
    with USERS:
        for model in held.models.values():
            cast(Hosted, model).users += change
