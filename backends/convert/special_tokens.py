"""A model's special tokens, such as BOS and EOS, and its chat templates."""

from collections.abc import Mapping
from typing import Any, Final

from gguf import GGUFWriter

from backends.convert import support
from backends.convert.snapshot import Snapshot
from backends.convert.splitting import parts

_SETTERS: Final = {
    "bos": GGUFWriter.add_bos_token_id,
    "eos": GGUFWriter.add_eos_token_id,
    "eot": GGUFWriter.add_eot_token_id,
    "unk": GGUFWriter.add_unk_token_id,
    "sep": GGUFWriter.add_sep_token_id,
    "pad": GGUFWriter.add_pad_token_id,
    "mask": GGUFWriter.add_mask_token_id,
}
# What transformers assumes where the files are silent. An encoder's text runs from CLS to SEP.
_ENCODER_DEFAULTS: Final = {
    "bos": ("[CLS]", "<s>"),
    "eos": ("[SEP]", "</s>"),
    "sep": ("[SEP]", "</s>"),
    "unk": ("[UNK]", "<unk>"),
    "pad": ("[PAD]", "<pad>"),
    "mask": ("[MASK]", "<mask>"),
}


def add_special_tokens(
    header: GGUFWriter,
    snapshot: Snapshot,
    tokenizer: Mapping[str, Any],
    settings: Mapping[str, Any],
    ids: Mapping[str, int],
    model_kind: str,
) -> None:
    is_encoder = support.family(snapshot.config) == "bert"
    roles = {
        role: token
        for role in _SETTERS
        if (token := _find(role, snapshot, settings, ids, is_encoder=is_encoder)) is not None
    }
    first, last = (ids.get(text or "") for text in _frame(tokenizer))
    if first is not None:
        roles["bos"] = first
    # An embedding model may close its input with another token than the one that ends a reply.
    if last is not None and roles.setdefault("eos", last) != last:
        roles["eot"], roles["eos"] = roles["eos"], last
    if (other_end := _other_end(snapshot, roles, len(ids))) is not None:
        roles.setdefault("eot", other_end)
    for role, token in roles.items():
        _SETTERS[role](header, token)

    adds_bos = first is not None if tokenizer.get("post_processor") else model_kind == "llama"
    if model_kind == "llama":
        # transformers decides whether a Llama tokenizer adds BOS and EOS from these two settings.
        adds_bos = bool(settings.get("add_bos_token", adds_bos))
    header.add_add_bos_token(is_encoder or adds_bos or bool(settings.get("add_bos_token")))
    header.add_add_eos_token(is_encoder or last is not None or bool(settings.get("add_eos_token")))
    if is_encoder and model_kind != "bert":
        # RoBERTa puts two separators between the texts of a pair.
        header.add_add_sep_token(True)
    if templates := chat_templates(snapshot):
        header.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])


def chat_templates(snapshot: Snapshot) -> dict[str, str]:
    """The Jinja templates by name, from wherever this version of transformers saved them."""
    if snapshot.has("chat_template.jinja"):
        others = sorted(snapshot.folder.glob("additional_chat_templates/*.jinja"))
        named = {path.stem: snapshot.text(f"{path.parent.name}/{path.name}") for path in others}
        return {"default": snapshot.text("chat_template.jinja"), **named}
    for name in ("chat_template.json", "tokenizer_config.json"):
        found = snapshot.settings(name).get("chat_template")
        if found and isinstance(found, str):
            return {"default": found}
        if found:
            return {entry["name"]: entry["template"] for entry in found}
    return {}


def _find(
    role: str, snapshot: Snapshot, settings: Mapping[str, Any], ids: Mapping[str, int], *, is_encoder: bool
) -> int | None:
    entry = settings.get(f"{role}_token")
    texts = [entry.get("content") if isinstance(entry, dict) else entry]
    for text in [*texts, *(_ENCODER_DEFAULTS.get(role, ()) if is_encoder else ())]:
        if isinstance(text, str) and text in ids:
            return ids[text]
    return next(iter(_token_ids(support.text_config(snapshot.config), role, len(ids))), None)


def _token_ids(config: Mapping[str, Any], role: str, size: int) -> list[int]:
    found = config.get(f"{role}_token_id")
    return [
        n for n in (found if isinstance(found, list) else [found]) if isinstance(n, int) and 0 <= n < size
    ]


def _other_end(snapshot: Snapshot, roles: Mapping[str, int], size: int) -> int | None:
    """A second token that ends generation, as chat models list in generation_config.json."""
    ends = _token_ids(snapshot.settings("generation_config.json"), "eos", size)
    # With the tokenizer's own end token in the list, llama.cpp finds the others by their text.
    return ends[-1] if ends and roles.get("eos") not in ends else None


def _frame(tokenizer: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The tokens that the tokenizer puts before and after a text."""
    for part in parts(tokenizer.get("post_processor")):
        if part["type"] in ("RobertaProcessing", "BertProcessing"):
            return part["cls"][0], part["sep"][0]
        if part["type"] == "TemplateProcessing":
            first, last = (part["single"][end].get("SpecialToken", {}).get("id") for end in (0, -1))
            return first, last
    return None, None
