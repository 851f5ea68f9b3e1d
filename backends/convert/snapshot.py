"""A Hugging Face model folder: its JSON files and its safetensors."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import safetensors
from gguf import GGMLQuantizationType

from backends.convert.errors import FETCH_AGAIN, USE_A_GGUF, ConversionError
from backends.convert.support import Config
from backends.convert.tensors import Tensor, decoded, raw

_FLOATS: Final = {name: GGMLQuantizationType[name] for name in ("F32", "F16", "BF16")}
# Index tables and attention masks that transformers saves beside the weights.
_BUFFERS: Final = ("position_ids", ".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not self.has("config.json"):
            raise ConversionError(
                f"{folder} has no config.json", "Give the folder that holds config.json and the safetensors"
            )
        self.config = self.settings("config.json")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ConversionError(f"{self.folder / name} is not UTF-8 text", FETCH_AGAIN) from None

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise ConversionError(f"{self.folder / name} is not JSON ({error})", FETCH_AGAIN) from None

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON object, or an empty one if the file is absent."""
        found = self.json(name) if self.has(name) else {}
        if not isinstance(found, dict):
            raise ConversionError(f"{self.folder / name} does not hold a JSON object", FETCH_AGAIN)
        return found

    def number(self, config: Config, *keys: str, default: int | None = None) -> int:
        """The first of `keys` that the config sets, which must be a positive whole number."""
        value = next((config[key] for key in keys if config.get(key) is not None), default)
        if not str(value).isdecimal() or not 0 < int(str(value)) < 2**31:
            raise ConversionError(
                f"{self.folder / 'config.json'} needs a positive whole number for {keys[0]}, not {value!r}",
                "Correct the file",
            )
        return int(str(value))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for shard in self._shards() for name, tensor in _read_shard(shard)}

    def _shards(self) -> list[Path]:
        if self.has("model.safetensors"):
            return [self.folder / "model.safetensors"]
        index = self.settings("model.safetensors.index.json").get("weight_map", {})
        names = sorted(set(index.values()) or {path.name for path in self.folder.glob("model*.safetensors")})
        if not names:
            raise ConversionError(
                f"{self.folder} has no model.safetensors (pickled .bin files can run code, so are not read)",
                USE_A_GGUF,
            )
        for name in names:
            if Path(name).name != name or not self.has(name):
                raise ConversionError(f"The shard {name!r} is not in {self.folder}", FETCH_AGAIN)
        return [self.folder / name for name in names]


def _read_shard(path: Path) -> Iterator[tuple[str, Tensor]]:
    # The library checks the header against the file, but cannot hand bf16 to numpy.
    try:
        safetensors.safe_open(str(path), framework="np")
    except safetensors.SafetensorError as error:
        raise ConversionError(f"{path} is not a whole safetensors file ({error})", FETCH_AGAIN) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    for name, entry in header.items():
        if name == "__metadata__" or name.endswith(_BUFFERS):
            continue
        shape = tuple(entry["shape"])
        if entry["dtype"] not in _FLOATS or not shape or 0 in shape:
            raise ConversionError(
                f"{name} in {path} is {entry['dtype']} of shape {shape}, not F32, F16 or BF16 weights",
                USE_A_GGUF,
            )
        yield name, decoded(raw(path, data_start + entry["data_offsets"][0], shape, _FLOATS[entry["dtype"]]))
