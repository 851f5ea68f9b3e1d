"""Figures recorded from transformers and sentence-transformers, which the test suite does not install.

To record them again, in an environment with sentence-transformers, sentencepiece and protobuf:

    python -m tests.support.oracle
"""

import json
import tempfile
from pathlib import Path

from tests.support.checkpoints import CHECKPOINTS, RANKERS, TEXT, write_checkpoint

RECORDING = Path(__file__).with_name("oracle.json")
KEPT_VALUES = 24
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Café naïve — 漢字, 🦙 and ÅNGSTRÖM\tunits!\r\nSecond line: x=3.14e-2",
    "한국어 문장입니다. हिन्दी भाषा, தமிழ், ΟΔΟΣ, a\u200bb",
    f"The digest is {'0123456789abcdef' * 8}.",
    "Rivers carry sediment to the sea, where it settles in layers. " * 15,
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "About 2.1 million people live in Paris.",
    "The urban area of Berlin comprised about 4.1 million people in 2014.",
    "How many people live in Berlin?",
]
# For the tiny rankers, which read PAIR_TOKENS: a pair that fits, then each way of being too long.
PAIR_TOKENS = 48
_LONG = "the theme, then the end " * 12
PAIRS = [
    ("the end", "then 12"),
    ("the", _LONG),
    (_LONG, "me"),
    (_LONG, "12 " + _LONG),
    ("12 " + _LONG, _LONG),
]
GPT2_PROMPT = "The capital of France is"


def recorded():
    return json.loads(RECORDING.read_text())


def _rounded(values):
    return [round(float(value), 4) for value in values]


def _checkpoint(name, folder):
    """The tokens of TEXT; then a decoder's last logits, or an encoder's mean vector."""
    import sentencepiece
    import tokenizers
    import torch
    import transformers

    write_checkpoint(folder, name)
    if (folder / "tokenizer.model").exists():
        tokens = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
            TEXT, add_bos=True
        )
    else:
        tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    is_encoder = "bert" in name
    loader = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    output = loader.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens]))[0][0].detach()
    return {
        "tokens": tokens,
        "values": _rounded((output.mean(0) if is_encoder else output[-1])[:KEPT_VALUES]),
    }


def _scores(name, folder):
    import sentence_transformers

    ranker = sentence_transformers.CrossEncoder(str(write_checkpoint(folder, name)), max_length=PAIR_TOKENS)
    return _rounded(ranker.predict(PAIRS))


def _record():
    import sentence_transformers
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        figures = {name: _checkpoint(name, Path(folder) / name) for name in CHECKPOINTS}
        figures |= {name: _scores(name, Path(folder) / name) for name in RANKERS}
    embedder = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    figures["minilm"] = [_rounded(vector) for vector in embedder.encode(SENTENCES)]
    ranker = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    figures["minilm-rerank"] = _rounded(ranker.predict([(QUERY, document) for document in DOCUMENTS]))
    writer = transformers.pipeline("text-generation", "openai-community/gpt2")
    (completion,) = writer(GPT2_PROMPT, max_new_tokens=8, do_sample=False, return_full_text=False)
    figures["openai-community/gpt2"] = completion["generated_text"]
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in figures.items()]
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    _record()
