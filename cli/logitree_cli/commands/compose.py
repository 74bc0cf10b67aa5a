"""`logitree compose`"""

import json
import os
import re
import shlex
from pathlib import Path

import jinja2

from logitree import InvalidRequestError
from logitree_cli.options import ComposeOptions
from logitree_cli.terminal import shown
from logitree_nodes.models.checkpoint.adapter import ADAPTER_CONFIG, LoraConfig
from logitree_server.host import launch

_CHECKOUT = Path(__file__).resolve().parents[3]
_DOCKERFILE = "deploy/Dockerfile"
_IMAGE = "logitree:gpu"

_FILES = ".onnx", ".gguf"


def run(options: ComposeOptions) -> None:
    folder, replicas = options.out, _names(len(options.gpus))
    can_build = (_CHECKOUT / _DOCKERFILE).exists()  # A wheel has no sources for an image.
    mounts: dict[str, str] = {}
    services = _render(
        "compose.yaml",
        replicas=dict(zip(replicas, options.gpus, strict=True)),
        command=shlex.join(_serve(options, mounts)),
        mounts=mounts,
        image=options.image or _IMAGE,
        pulled=bool(options.image),
        checkout=str(_CHECKOUT) if can_build and not options.image else None,
    )
    files = {folder / "compose.yaml": services, folder / "haproxy.cfg": proxy_config(len(replicas))}
    if (taken := [path for path in files if path.exists()]) and not options.overwrite:
        raise InvalidRequestError(f"{taken[0]} exists: pass --overwrite, or another --out")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
        path.chmod(0o644)  # The proxy has a user of its own, and no secret is in them.
    print(shown(f"Wrote {' and '.join(map(str, files))}."))
    if not (can_build or options.image):
        print("Name an image with --image, or build it in a checkout of logitree:\n")
        print(f"docker build -f {_DOCKERFILE} -t {_IMAGE} .\n")
    print(shown(f"To start:\n\ncd {shlex.quote(str(folder.absolute()))} && docker compose up"))


def proxy_config(count: int) -> str:
    """deploy/haproxy.cfg is this, for two replicas."""
    # When all calls have one prefix, this leaves the last replica half of an even share.
    factor = 100 + max(50 // max(count - 1, 1), 1)
    return _render("haproxy.cfg", replicas=_names(count), factor=factor)


def _names(count: int) -> list[str]:
    return [f"replica-{number}" for number in range(1, count + 1)]


def _serve(options: ComposeOptions, mounts: dict[str, str]) -> list[str]:
    """A replica's command. `mounts` gains the folders that it names."""
    words = ["serve"]
    for name, model in launch.named(options.models).items():
        launch.recipe_for(options.model_options, model)  # Or each replica would refuse it for ever.
        words.append(f"{name}=" * bool(name) + _inside(model, mounts))
        if "base" not in options.model_options:
            _mount_base(Path(model).expanduser(), mounts)
    flags: dict[str, object] = dict(options.model_options)
    if base := options.model_options.get("base"):
        flags["base"] = _inside(str(base), mounts)
    if template := options.model_options.get("chat_template"):
        own = f"/mnt/{len(mounts) + 1}/chat_template.jinja"
        flags["chat_template"] = mounts.setdefault(os.path.realpath(template), own)
    words += (f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
    return [*words, "--host=0.0.0.0", "--device=cuda"]


def _inside(model: str, mounts: dict[str, str]) -> str:
    """As a container sees it. A folder keeps its last name, which is the model's."""
    if not model or not (path := Path(os.path.expanduser(model))).exists():  # noqa: PTH111
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?([@:]\S+)?", model) or path.suffix in _FILES:
            raise InvalidRequestError(f"{model!r} is not a path here, nor a Hugging Face id")
        return model
    folder = path = path.resolve()
    if path.is_file():  # An export needs the tokenizer beside it, or beside its folder.
        folder = path.parents[path.parent.name == "onnx"]
    if not any(x.suffix in (".json", ".gguf") for x in folder.iterdir()):
        raise InvalidRequestError(f"{folder} holds no model: name the folder with its config.json")
    _check_links(folder, path)
    target = mounts.setdefault(str(folder), f"/mnt/{len(mounts) + 1}/{folder.name}")
    return str(target / path.relative_to(folder))


def _mount_base(model: Path, mounts: dict[str, str]) -> None:
    """A LoRA names the folder that it was trained on, so a container must have that at its path."""
    if not (model / ADAPTER_CONFIG).is_file():
        return
    if (base := Path(LoraConfig.read(model).base_model_name_or_path or "?")).is_dir():
        if not base.is_absolute() or mounts.setdefault(str(base.resolve()), str(base)) != str(base):
            raise InvalidRequestError(
                f"{model} was trained on the folder {base}: pass it as --base"
            )
        _check_links(base.resolve(), base.resolve())


def _check_links(folder: Path, model: Path) -> None:
    """A container has the folder alone, at another path. The Hub's cache is made of such links."""
    for link in filter(Path.is_symlink, (model if model.is_dir() else model.parent).iterdir()):
        inside = Path(os.path.realpath(link)).is_relative_to(folder)
        if link.is_file() and (link.readlink().is_absolute() or not inside):
            raise InvalidRequestError(
                f"{link} is a link that a container could not follow: "
                "name a copy of the folder that `cp -rL` has made, or a Hugging Face id"
            )


def _render(name: str, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("logitree_cli"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["text"] = _text
    return templates.get_template(f"{name}.jinja").render(values)


def _text(value: str, then: str = "") -> str:
    """A YAML string, in which Compose expands the variables of `then` alone."""
    if not value.isprintable():
        raise InvalidRequestError(f"a compose file cannot hold the characters of {value!r}")
    return json.dumps(value.replace("$", "$$") + then, ensure_ascii=False)
