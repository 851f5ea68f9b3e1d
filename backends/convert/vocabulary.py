"""A model's tokenizer as GGUF metadata: byte-level BPE, SentencePiece, Unigram or WordPiece."""

import base64
import re
from collections.abc import Mapping
from typing import Any, Final

from gguf import GGUFWriter, TokenType

from backends.convert import support
from backends.convert.errors import USE_A_GGUF, ConversionError
from backends.convert.sentencepiece import Piece, read_sentencepiece
from backends.convert.snapshot import Snapshot
from backends.convert.special_tokens import add_special_tokens
from backends.convert.splitting import parts, splitting_name

Pieces = dict[int, Piece]
Tokenizer = Mapping[str, Any]

_WORD_START: Final = "▁"
_NEVER_MERGED: Final = -1e9
_BYTE: Final = re.compile(r"<0x[0-9A-F]{2}>")
# Some models forget to flag their turn markers, and a user's text could then forge a turn.
_LOOKS_LIKE_CONTROL: Final = re.compile(r"<[|｜].*[|｜]>")
_BERT_SPECIAL_TOKENS: Final = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def add_vocabulary(header: GGUFWriter, snapshot: Snapshot, size: int) -> None:
    """`size` is the number of embedding rows, which is often padded beyond the tokenizer's."""
    tokenizer = snapshot.settings("tokenizer.json") or _from_older_files(snapshot)
    settings = snapshot.settings("special_tokens_map.json") | snapshot.settings("tokenizer_config.json")
    model_kind, pieces = _read_pieces(header, snapshot, tokenizer, settings)
    # An added token with no embedding row, usually padding, can never be used.
    if (count := max(pieces, default=0) + 1) > size:
        raise ConversionError(f"The tokenizer has {count} tokens but the weights have {size}", USE_A_GGUF)
    pieces |= _added_pieces(snapshot, tokenizer, settings, pieces)
    rows = [pieces.get(n) or Piece(f"[PAD{n}]", _NEVER_MERGED, TokenType.UNUSED) for n in range(size)]
    header.add_tokenizer_model(model_kind)
    header.add_token_list([_mark_word_start(row) if model_kind == "bert" else row.text for row in rows])
    header.add_token_types([int(row.type) for row in rows])
    if model_kind in ("llama", "t5"):
        header.add_token_scores([row.score for row in rows])
    add_special_tokens(
        header, snapshot, tokenizer, settings, {row.text: n for n, row in enumerate(rows)}, model_kind
    )


def _read_pieces(
    header: GGUFWriter, snapshot: Snapshot, tokenizer: Tokenizer, settings: Mapping[str, Any]
) -> tuple[str, Pieces]:
    model = tokenizer.get("model", {})
    is_byte_level = any(part.get("type") == "ByteLevel" for part in parts(tokenizer.get("pre_tokenizer")))
    if is_byte_level:
        header.add_tokenizer_pre(splitting_name(tokenizer))
        header.add_token_merges([" ".join(pair) for pair in _merges(model)])
        header.add_bool("tokenizer.ggml.clean_spaces", bool(settings.get("clean_up_tokenization_spaces")))
        return "gpt2", _plain(model["vocab"])
    header.add_tokenizer_pre("default")
    if model.get("type") == "WordPiece" or "max_input_chars_per_word" in model:
        return "bert", _wordpiece(header, tokenizer, settings)
    if isinstance(model.get("vocab"), list):
        return "t5", _unigram(header, tokenizer)
    if snapshot.has("tokenizer.model"):
        found = read_sentencepiece(snapshot.folder / "tokenizer.model")
        if found.is_bpe:
            header.add_add_space_prefix(found.adds_space and settings.get("add_prefix_space") is not False)
            return "llama", dict(enumerate(found.pieces))
    if model.get("byte_fallback"):
        header.add_add_space_prefix(_adds_space(tokenizer))
        return "llama", _scored_by_merges(model)
    raise ConversionError(
        f"{snapshot.folder} has no tokenizer that llama.cpp can run "
        "(looked for tokenizer.json, tokenizer.model, vocab.json and vocab.txt)",
        USE_A_GGUF,
    )


def _from_older_files(snapshot: Snapshot) -> dict[str, Any]:
    """What tokenizer.json would say, for a model that was saved without one."""
    if snapshot.has("vocab.json") and snapshot.has("merges.txt"):
        if support.family(snapshot.config) not in ("gpt2", "bert"):
            raise ConversionError(
                f"{snapshot.folder} has no tokenizer.json to say how text is split", USE_A_GGUF
            )
        lines = snapshot.text("merges.txt").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        vocab = snapshot.settings("vocab.json")
        markers: list[str] = [
            text for text in ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>") if text in vocab
        ]
        tokenizer = {"model": {"vocab": vocab, "merges": merges}, "pre_tokenizer": {"type": "ByteLevel"}}
    elif snapshot.has("vocab.txt"):
        vocab = {text: n for n, text in enumerate(snapshot.text("vocab.txt").removesuffix("\n").split("\n"))}
        markers = [text for text in _BERT_SPECIAL_TOKENS if text in vocab]
        tokenizer = {"model": {"type": "WordPiece", "vocab": vocab}}
    else:
        return {}
    return {**tokenizer, "added_tokens": [{"id": vocab[t], "content": t, "special": True} for t in markers]}


def _plain(vocab: Mapping[str, int]) -> Pieces:
    return {token: Piece(text, 0.0, TokenType.NORMAL) for text, token in vocab.items()}


def _merges(model: Tokenizer) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _wordpiece(header: GGUFWriter, tokenizer: Tokenizer, settings: Mapping[str, Any]) -> Pieces:
    normalizer = next((p for p in parts(tokenizer.get("normalizer")) if p["type"] == "BertNormalizer"), {})
    # transformers lets tokenizer_config.json overrule tokenizer.json here.
    lowercase = bool(settings.get("do_lower_case", normalizer.get("lowercase", True)))
    strips = settings.get("strip_accents", normalizer.get("strip_accents"))
    header.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    header.add_bool("tokenizer.ggml.normalizer.strip_accents", lowercase if strips is None else bool(strips))
    return _plain(tokenizer["model"]["vocab"])


def _mark_word_start(piece: Piece) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that begin one."""
    if piece.type != TokenType.NORMAL:
        return piece.text
    return piece.text[2:] if piece.text.startswith("##") and piece.text != "##" else _WORD_START + piece.text


def _unigram(header: GGUFWriter, tokenizer: Tokenizer) -> Pieces:
    model = tokenizer["model"]
    for part in parts(tokenizer.get("normalizer")):
        if part.get("precompiled_charsmap"):
            header.add_precompiled_charsmap(base64.b64decode(part["precompiled_charsmap"]))
    header.add_add_space_prefix(_adds_space(tokenizer))
    header.add_remove_extra_whitespaces(True)
    return {
        token: Piece(
            text, float(score), TokenType.UNKNOWN if token == model.get("unk_id") else TokenType.NORMAL
        )
        for token, (text, score) in enumerate(model["vocab"])
    }


def _scored_by_merges(model: Tokenizer) -> Pieces:
    """llama.cpp merges the pair with the best score, so a piece scores by its earliest merge."""
    scores: dict[str, float] = {}
    for rank, pair in enumerate(_merges(model)):
        scores.setdefault("".join(pair), -float(rank))

    def type_of(text: str) -> TokenType:
        if text == model.get("unk_token"):
            return TokenType.UNKNOWN
        return TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL

    return {
        n: Piece(text, scores.get(text, _NEVER_MERGED), type_of(text)) for text, n in model["vocab"].items()
    }


def _adds_space(tokenizer: Tokenizer) -> bool:
    for part in (*parts(tokenizer.get("normalizer")), *parts(tokenizer.get("pre_tokenizer"))):
        if part["type"] == "Prepend":
            return True
        if part["type"] == "Metaspace":
            return part.get("prepend_scheme") != "never" and part.get("add_prefix_space") is not False
    return False


def _added_pieces(
    snapshot: Snapshot, tokenizer: Tokenizer, settings: Mapping[str, Any], base: Pieces
) -> Pieces:
    entries = [
        {"id": token, "content": text} for text, token in snapshot.settings("added_tokens.json").items()
    ]
    entries += tokenizer.get("added_tokens") or []
    entries += [{**entry, "id": int(n)} for n, entry in (settings.get("added_tokens_decoder") or {}).items()]
    added = {}
    for entry in entries:
        token, text = entry["id"], entry["content"]
        if token in base and base[token].type == TokenType.UNKNOWN:
            continue
        is_control = entry.get("special") or _LOOKS_LIKE_CONTROL.fullmatch(text)
        if is_control:
            added[token] = Piece(text, 0.0, TokenType.CONTROL)
        else:
            added[token] = Piece(text.replace(_WORD_START, " "), 0.0, TokenType.USER_DEFINED)
    return added
