"""The memory estimate beside what llama.cpp allocated, and beside the worker's resident size after work."""

import argparse
from pathlib import Path
from typing import Any, Final

from benchmarks.harness import Llamayard, pulled

PARTS: Final = ("weights_bytes", "kv_bytes", "compute_bytes")
VARIANTS: Final[dict[str, dict[str, Any]]] = {
    "defaults": {},
    "pool 1024": {"context_size": 1024, "kv_pool": 1024},
    "batch 64": {"context_size": 1024, "kv_pool": 1024, "parameters": {"batch": 64}},
    "q8_0 cache": {"cache_type_k": "q8_0", "cache_type_v": "q8_0"},
    "no flash attention": {"context_size": 1024, "kv_pool": 4096, "flash_attention": False},
    "no mmap": {"context_size": 1024, "kv_pool": 1024, "mmap": False},
}


def measure(server: Llamayard, name: str) -> str:
    """One row of the table. The work is one input that fills a step."""
    server.http.post(f"/admin/models/{name}/load").raise_for_status()
    abilities, text = server.http.get("/admin/workers").json()[0]["abilities"], " apple" * 500
    if "completion" in abilities:
        path, body = "completions", {"prompt": text, "max_tokens": 2}
    elif "rerank" in abilities:
        path, body = "rerank", {"query": "fruit", "documents": [text]}
    else:
        path, body = "embeddings", {"input": text[:1200]}
    server.http.post(f"/v1/{path}", json={"model": name, **body}).raise_for_status()
    (worker,) = server.http.get("/admin/workers").json()
    server.http.post(f"/admin/models/{name}/unload").raise_for_status()
    estimated = [worker["estimate"][part] for part in PARTS]
    allocated = [sum(device[part] for device in worker["placement"]["devices"]) for part in PARTS]
    return "  ".join(
        [
            *(
                f"{ours / 2**20:5.0f}/{theirs / 2**20:<5.0f}"
                for ours, theirs in zip(estimated, allocated, strict=True)
            ),
            f"{sum(estimated) / sum(allocated) - 1:+7.1%}",
            f"{worker['estimated_bytes'] / 2**20:6.0f}/{worker['memory_bytes'] / 2**20:<5.0f}",
            f"{worker['estimated_bytes'] / worker['memory_bytes'] - 1:+7.1%}",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="*", type=Path, help="GGUF files; by default smollm2 and minilm")
    parser.add_argument("--short", action="store_true", help="try only the default settings")
    arguments = parser.parse_args()
    files = arguments.weights or [pulled(name) / f"{name}.gguf" for name in ("smollm2", "minilm")]
    print(
        f"{'MiB, estimated/measured':46}  weights      KV cache     compute      error    process       error"
    )
    # The prompt cache is left out: it is a cap on later growth, not a need.
    with Llamayard(PROMPT_CACHE_RAM=0, PROMPT_CACHE_DISK=0, THREADS=1) as server:
        for weights in files:
            for label, config in list(VARIANTS.items())[: 1 if arguments.short else None]:
                server.add_model("measured", weights, **config)
                print(f"{weights.stem[:24]:25}{label:21}{measure(server, 'measured')}", flush=True)


if __name__ == "__main__":
    main()
