"""Refuses a swap to folders that are partly of one language model, and partly of another."""

from collections.abc import Mapping

from logitree_nodes import ModelError
from logitree_server.host.changes import Families, Table


def check_agreement(loaded: Table, fresh: Table, families: Families) -> None:
    """Nodes that had their tokenizer in common must still have. One may have its own by design."""
    after = {**loaded, **fresh}
    for family in {families.of(name) for name in fresh}:
        names = [name for name in after if families.of(name) == family]
        then = _traits({name: loaded[name] for name in names if name in loaded})
        for trait, holders in _traits({name: after[name] for name in names}).items():
            if len(holders) > 1 and len(then.get(trait, ())) <= 1:
                one, other, *_ = holders.values()
                raise ModelError(
                    f"{one!r} and {other!r} have different tokenizers, as if only some of a "
                    "model's folders were replaced: use `logitree build --update`"
                )


def _traits(sources: Table) -> Mapping[str, Mapping[object, str]]:
    """For each trait, a model for each of its values."""
    found: dict[str, dict[object, str]] = {}
    for name, source in sources.items():
        for trait, value in source.vocabulary.items():
            found.setdefault(trait, {}).setdefault(value, name)
    return found
