"""`logitree inspect`"""

from logitree_cli.options import InspectOptions
from logitree_cli.terminal import shown
from logitree_nodes.builds.inspection import Report, Sizes, inspect
from logitree_server.host.launch import recipe_for


def run(options: InspectOptions) -> None:
    report = inspect(options.model, recipe_for(options.model_options, options.model))
    for name, fact in _facts(report).items():
        if fact:
            print(shown(f"{name:<18}{fact}"))


def _facts(report: Report) -> dict[str, str | None]:
    condition = "" if report.is_checked else ", if its graph takes input_ids and gives logits"
    path = f", as an ONNX export with no sharing or cache{condition}" if report.export else ""
    within = f", the text model of {report.wrapper}" if report.wrapper else ""
    builds = {
        name: _sizes(x) if isinstance(x, Sizes) else f"no: {x}" for name, x in report.builds.items()
    }
    return {
        "supported": f"yes{path}",
        "family": report.family + within,
        "LoRA of": report.base,
        "widened from": report.widened,
        "export": report.export,
        "context": f"{report.context:,} tokens",
    } | builds


def _sizes(sizes: Sizes) -> str:
    parts = [f"{sizes.weights / 1e6:,.1f} MB of weights"]
    parts += [f"{sizes.token:,} bytes of cache for a token"] * bool(sizes.token)
    parts += [f"{sizes.context / 1e6:,.1f} MB for a context"] * bool(sizes.context)
    parts += [f"{sizes.state:,} bytes for a kept state"] * bool(sizes.state)
    return ", ".join(parts)
