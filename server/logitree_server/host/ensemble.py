"""Runs the steps of an ensemble that a caller's outputs need, each as soon as it can."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache

from logitree_nodes import ModelError, Request, Tensors
from logitree_server.host.batching import Batcher
from logitree_server.host.hosted import Hosted
from logitree_server.host.model import OnPart
from logitree_server.host.sources import Source
from logitree_server.host.wiring import Step, wire


class Ensemble(Hosted):
    """Its steps are the models that it was made with, so a call never spans a swap."""

    def __init__(self, source: Source, load: Callable[[str], Hosted]) -> None:
        super().__init__(source)
        steps, self._models = [], list[Hosted]()
        for step in source.config.ensemble_scheduling.step:
            self._models.append(model := load(step.model_name))
            if step.model_version not in (-1, int(model.version)):
                raise ModelError(
                    f"a step's model_version is {step.model_version}, but only the latest "
                    f"version of {model.name!r} is served: use -1 or {model.version}"
                )
            if model.decoupled:
                raise ModelError(
                    f"the embedded host runs no decoupled step, and {model.name!r} is one"
                )
            steps.append(Step(model, dict(step.input_map), dict(step.output_map)))
        self._steps = wire(self, steps)
        self._plan = lru_cache(maxsize=64)(self._make_plan)
        self._answer: Callable[[Request], Awaitable[Tensors]] = self._run_steps
        if self.max_batch_size and all(model.is_stock for model in self._models):
            self._answer = Batcher(self._run_steps, self.max_batch_size).infer

    def needs(self) -> Iterable[Hosted]:
        return self._models

    async def _work(self, request: Request, on_part: OnPart | None) -> Tensors:
        return await self._answer(request)

    async def _run_steps(self, request: Request) -> Tensors:
        tensors = dict(request.inputs)

        async def run(step: Step) -> None:
            inputs = {name: tensors[t] for name, t in step.inputs.items() if t in tensors}
            produced = await step.model.infer(Request(inputs, request.parameters, plan[step]))
            tensors.update({step.outputs[name]: array for name, array in produced.items()})

        plan = self._plan(frozenset(request.outputs))
        waiting, finished = list(plan), set[Step]()
        running: dict[asyncio.Task[None], Step] = {}
        try:
            while waiting or running:
                ready = [step for step in waiting if step.after <= finished]
                waiting = [step for step in waiting if step not in ready]
                if len(ready) == 1 and not running:  # A chain needs no tasks.
                    await run(ready[0])
                    finished.add(ready[0])
                    continue
                running |= {asyncio.create_task(run(step)): step for step in ready}
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*done)
                finished.update(running.pop(task) for task in done)
        finally:
            for task in running:
                task.cancel()
        return tensors

    def _make_plan(self, outputs: frozenset[str]) -> dict[Step, list[str]]:
        """The steps that are needed, with the outputs that are needed of each."""
        needed, plan = set(outputs), {}
        for step in reversed(self._steps):
            if names := [name for name, tensor in step.outputs.items() if tensor in needed]:
                plan[step] = names
                needed.update(step.inputs.values())
        return plan
