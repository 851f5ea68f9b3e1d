"""Ask a real server for a value of each schema, and validate every reply that ends in `stop`."""

import argparse
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import jsonschema

from benchmarks.harness import Llamayard, pulled
from benchmarks.schemas.samples import Schema, validate, varied_schemas

HANG_S = 300
# `caught` is an error for a reply that broke a rule, such as `uniqueItems`, that no grammar can hold.
GOOD_OUTCOMES = ("stop", "length", "caught")


def outcome(http: httpx.Client, max_tokens: int, schema: Schema) -> str:
    body = {
        "model": "model",
        "messages": [{"role": "user", "content": "Give a short example as JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
        "max_tokens": max_tokens,
        "temperature": 0.8,
        "seed": 1,
    }
    try:
        response = http.post("/v1/chat/completions", json=body, timeout=HANG_S)
    except httpx.TimeoutException:
        return report("hung", schema, "")
    if response.is_error:
        return report("caught" if "after generation" in response.text else "refused", schema, response.text)
    choice = response.json()["choices"][0]
    if choice["finish_reason"] == "stop":
        try:
            validate(json.loads(choice["message"]["content"]), schema)
        except (ValueError, jsonschema.ValidationError):
            return report("invalid", schema, choice["message"]["content"])
    return str(choice["finish_reason"])


def report(fault: str, schema: Schema, detail: str) -> str:
    print(f"{fault}: {json.dumps(schema)}\n  {detail}", flush=True)
    return fault


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1, help="chooses the schemas")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--gguf", type=Path, help="the starter model, if left out")
    args = parser.parse_args()
    with Llamayard() as server, ThreadPoolExecutor(8) as pool:
        threads = {"threads": args.threads} if args.threads else {}
        server.add_model("model", args.gguf or pulled("smollm2") / "smollm2.gguf", **threads)
        started = time.monotonic()
        ask = partial(outcome, server.http, args.max_tokens)
        counts = Counter(pool.map(ask, varied_schemas(args.count, args.seed)))
    print(f"{args.count} schemas in {time.monotonic() - started:.0f} s")
    for name in (*GOOD_OUTCOMES, "invalid", "refused", "hung"):
        print(f"{name:8}{counts[name]:5}")
    raise SystemExit(1 if counts.keys() - GOOD_OUTCOMES else 0)


if __name__ == "__main__":
    main()
