"""A class for Ray Data's `map_batches`, with the model in its actor's process."""

import sys
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from logitree import embedded
from logitree.async_client import AsyncClient
from logitree.blocking import Blocking, LoopThread
from logitree.core import arrow
from logitree.core.fields import declared
from logitree.core.routes.choose import Choice, ChoiceRequest
from logitree.core.routes.perplexity import Perplexity, PerplexityRequest
from logitree.core.routes.score import IdsRequest, Score, TextRequest
from logitree.embedded import Embedded, Location, ModelOptions
from logitree.integrations.padding import unpadded

_COMMANDS: dict[str, tuple[list[Any], Any]] = {
    "perplexity": ([PerplexityRequest], Perplexity),
    "score": ([TextRequest, IdsRequest], Score),
    "choose": ([ChoiceRequest], Choice),
}
_OFTEN_DATA = "key", "entropy", "ranks", "words"
_OF_OTHERS = {"completion", "conversations", "functions", "system"}  # As the routes read them.


class RayScorer(Blocking):
    """Gives each batch a column for each field of `command`'s result, as a `pyarrow.Table`.

    A request's field comes from the column of its name, or from the one that `columns` has for it,
    or else from `fields`. A setting such as `temperature` comes from a column only if `columns`
    says so. The options are those of `Client(model=...)`. By default the model runs
    on the GPU, or on as many threads as the CPUs, that Ray has given the actor.
    """

    def __init__(
        self,
        model: Location | Mapping[str, Location],
        command: Literal["perplexity", "score", "choose"] = "perplexity",
        *,
        columns: Mapping[str, str] | None = None,
        fields: Mapping[str, Any] | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        if command not in _COMMANDS:
            raise ValueError(f"command cannot be {command!r}: use one of {', '.join(_COMMANDS)}")
        requests, self._result = _COMMANDS[command]
        known = {name for request in requests for name in declared(request)} - {"key"}
        self._named, self._fields = dict(columns or {}), dict(fields or {})
        if unknown := (self._named.keys() | self._fields.keys()) - known:
            raise ValueError(f"{min(unknown)!r} is not a field of {command}")
        settings = requests[0].settings()
        self._doubtful = {
            x: settings[x] for x in settings.keys() - self._named.keys() - self._fields.keys()
        }
        self._found = (known | _OF_OTHERS).difference(_OFTEN_DATA, self._named, settings)
        self._host = Embedded(model, _given_by_ray() | embedded.checked(options), None, 0)
        self._loop = LoopThread(self._host.close)
        self._answer = getattr(AsyncClient.over(self._host), f"{command}_batch")

    def __call__(self, batch: Any) -> Any:
        """`batch` is in any of Ray's formats. Only "pyarrow" keeps every column's type."""
        import pyarrow as pa

        table = (
            pa.table({x: _array(pa, batch[x]) for x in batch})
            if isinstance(batch, Mapping)
            else pa.table(batch)
        )
        results = self._loop.wait(self._answer(self._requests(table)))
        own = arrow.columns(self._result, results)
        names = list(table.column_names)
        for at, name in enumerate(names):
            while name in own or name in names[:at]:
                names[at] = name = f"input_{name}"
        return pa.table([*table.columns, *own.values()], names=[*names, *own])

    def _requests(self, table: Any) -> list[dict[str, Any]]:
        from logitree.integrations.arrow_values import values

        for name in self._doubtful.keys() & table.column_names:
            if any(x not in (None, self._doubtful[name]) for x in values(table.column(name))):
                raise ValueError(
                    f"the column {name!r} has the name of an option: pass columns={{{name!r}: "
                    f"{name!r}}} to use it as that, or fields={{{name!r}: ...}} if it is data"
                )
        if lacking := set(self._named.values()) - set(table.column_names):
            raise ValueError(f"the batch has no column {min(lacking)!r}, only {table.column_names}")
        named = {name: name for name in self._found.intersection(table.column_names)} | self._named
        cells = {field: values(table.column(column)) for field, column in named.items()}
        rows = ({field: unpadded(x[at]) for field, x in cells.items()} for at in range(len(table)))
        return [row | {n: x for n, x in self._fields.items() if row.get(n) is None} for row in rows]


def _array(pa: Any, values: Any) -> Any:
    """Ray gives lists of one length as a matrix."""
    return pa.array(values.tolist() if getattr(values, "ndim", 1) > 1 else values)


def _given_by_ray() -> dict[str, Any]:
    if not (ray := sys.modules.get("ray")) or not ray.is_initialized():
        return {}
    if (context := ray.get_runtime_context()).get_task_id() is None:  # The driver.
        return {}
    assigned = context.get_assigned_resources()
    # Ray may leave the node's GPUs visible to an actor that has none of them.
    return (
        {}
        if assigned.get("GPU")
        else {"device": "cpu", "threads": max(int(assigned.get("CPU", 1)), 1)}
    )
