"""Converts a Hugging Face model folder."""

from pathlib import Path

from gguf import PoolingType

from backends.convert import support
from backends.convert.errors import USE_A_GGUF, ConversionError
from backends.convert.families import read_network
from backends.convert.output import Progress, Result, atomically
from backends.convert.pooling import declared_pooling, squashes_scores
from backends.convert.precision import write_model
from backends.convert.projector import write_projector
from backends.convert.snapshot import Snapshot
from backends.convert.special_tokens import chat_templates
from backends.convert.vocabulary import add_vocabulary
from backends.convert.whisper import write_whisper


def convert_checkpoint(
    folder: Path, draft: Path, quantization: str, mmproj: Path | None, progress: Progress
) -> Result:
    snapshot = Snapshot(folder)
    family = support.family(snapshot.config)
    if (reason := support.refusal(snapshot.config)) or family is None:
        raise ConversionError(f"{reason}", USE_A_GGUF)
    if family == "whisper":
        return write_whisper(snapshot, draft, quantization, progress)

    network = read_network(snapshot, family)
    kind, pooling = _purpose(snapshot)
    if pooling is not None:
        network.header.add_pooling_type(pooling)
    if kind == "rerank":
        network.header.add_bool("llamayard.rerank.sigmoid", squashes_scores(snapshot))
    vocab_size = network.tensors["token_embd.weight"].shape[0]
    network.header.add_type("model")
    network.header.add_vocab_size(vocab_size)
    add_vocabulary(network.header, snapshot, vocab_size)
    write_model(draft, network.header, network.tensors, quantization, progress)
    if family != "smolvlm" or mmproj is None:
        return Result("llama", kind, network.context_size)
    with atomically(mmproj) as projector:
        write_projector(snapshot, projector, progress)
    return Result("llama", kind, network.context_size, mmproj=True)


def _purpose(snapshot: Snapshot) -> tuple[str, PoolingType | None]:
    guess = support.kind(snapshot.config)
    if guess == "rerank":
        return guess, PoolingType.RANK
    if (pooling := declared_pooling(snapshot)) is not None:
        return "embeddings", pooling
    if guess == "embeddings":
        # What sentence-transformers does with a bare encoder.
        return guess, PoolingType.MEAN
    return "chat" if chat_templates(snapshot) else "completion", None
