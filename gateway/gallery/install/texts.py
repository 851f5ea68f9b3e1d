"""The config and templates that an install writes, sparing whatever the user wrote or edited."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gateway.catalog import safe_paths
from gateway.files import write_atomically
from gateway.gallery.install.manifest import Record, digest
from gateway.gallery.resolve.plan import Plan


@dataclass
class Texts:
    # By file name, the config last: a model appears only once it is whole.
    to_write: dict[str, bytes] = field(default_factory=dict)
    # The files that differ from the entry's and stay as they are.
    kept: list[str] = field(default_factory=list)
    # What the record will say.
    digests: dict[str, str] = field(default_factory=dict)

    def write(self, home: Path) -> None:
        for filename, data in self.to_write.items():
            path = safe_paths.inside(home, filename)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)


class _Dumper(yaml.SafeDumper):
    """Writes templates as blocks, which people can edit."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # The parser reads these three as line breaks unless they are escaped.
        has_odd_break = any(character in text for character in "\x85\u2028\u2029")
        style = '"' if has_odd_break else "|" if "\n" in text.strip() else '"' if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def config_name(name: str) -> str:
    return f"{name}.yaml"


def prepare(plan: Plan, home: Path, before: Record | None, force: bool) -> Texts:
    texts, written = Texts(), before.texts if before else {}
    config = plan.config

    def is_foreign(filename: str, data: bytes) -> bool:
        path = home / filename
        return path.exists() and digest(path.read_bytes()) not in (digest(data), written.get(filename))

    def add(filename: str, data: bytes) -> None:
        if is_foreign(filename, data) and not force:
            texts.kept.append(filename)
            if filename in written or filename == config_name(plan.name):
                texts.digests[filename] = written.get(filename, "")
        else:
            texts.to_write[filename], texts.digests[filename] = data, digest(data)

    own_config = home / config_name(plan.name)
    is_users_model = own_config.exists() and not written.get(own_config.name) and not force
    for filename, text in plan.templates.items():
        data, name = text.encode(errors="replace"), filename.removesuffix(".tmpl")
        uses = config.get("template")
        is_named = isinstance(uses, dict) and name in uses.values()
        # Many entries call theirs `chat`; one model's must not replace another's.
        if is_named and filename not in written and is_foreign(filename, data) and not is_users_model:
            own = f"{plan.name}-{name.replace('/', '-')}"
            repointed = {key: own if value == name else value for key, value in config["template"].items()}
            config, filename = config | {"template": repointed}, f"{own}.tmpl"
        add(filename, data)
    if config:
        dumped = yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
        add(own_config.name, dumped.encode())
    return texts
