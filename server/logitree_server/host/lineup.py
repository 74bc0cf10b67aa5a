"""The language models of a command line, laid out as `logitree build` would store them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from logitree_nodes import ModelError
from logitree_nodes.builds.shelf import in_use
from logitree_server.host.config import read_config
from logitree_server.host.layout import renamed, second_name
from logitree_server.host.names import language_models, owner_of, qualified
from logitree_server.host.sources import Folder, Source, latest_version


class Lineup:
    """`wiring` has the configs. `builders` are by name, which a lone model may leave empty."""

    def __init__(
        self, wiring: Folder, builders: Mapping[str, Callable[[], Path]], uses: ExitStack
    ) -> None:
        if language_models(wiring.names()):
            raise ModelError(f"{wiring.folder} has named models of its own: leave out MODEL")
        self.folder, self._wiring, self._builders = wiring.folder, wiring, builders
        self._first = next(iter(builders))
        self._builds = dict[str, Path]()
        for owner, build in builders.items():
            self._builds[owner] = build()
            uses.enter_context(in_use(self._builds[owner]))

    def names(self) -> list[str]:
        owners = dict.fromkeys(["", *self._builders])
        return [qualified(owner, plain) for owner in owners for plain in self._wiring.names()]

    def read(self, name: str) -> Source:
        owner = owner_of(name, self._builders)
        folder = self.folder / (name.removeprefix(f"{owner}.") if owner else name)
        config = read_config(folder)
        if owner and owner == self._first:
            config = second_name(config, owner)
        elif owner:
            config = renamed(config, owner, self._wiring.names())
        build = self._builds[owner or self._first]
        return self._wiring.source(config, latest_version(folder), model_dir=str(build))

    def refresh(self, name: str) -> None:
        """A model whose files have changed is built again."""
        owner = name if name in self._builders else owner_of(name, self._builders) or self._first
        self._builds[owner] = self._builders[owner]()
