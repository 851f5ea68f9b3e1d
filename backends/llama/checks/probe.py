"""Describes the build as JSON, in a process of its own, since a wrong build dies as it loads.

Given a ModelSpec on standard input, it also says whether llama.cpp accepts the weights' header.
"""

import dataclasses
import json
import sys

from backends.errors import WorkerError
from backends.llama.native import gpus, library
from backends.llama.native.model import Model
from backends.protocol import worker_pb2 as pb


def refusal(spec: pb.ModelSpec) -> tuple[str, str] | None:
    try:
        for path in filter(None, (spec.weights, spec.llama.draft_model)):
            Model(path, spec, dry_run=True).close()
    except WorkerError as error:
        return error.cause, error.remedy
    return None


def main() -> None:
    spec = pb.ModelSpec.FromString(sys.stdin.buffer.read())
    library.start()
    answer = {
        "version": library.BINDINGS_VERSION,
        "system_info": library.system_info(),
        "devices": [dataclasses.asdict(device) for device in library.devices()],
        "gpus": [dataclasses.asdict(gpu) for gpu in gpus.available()],
        "refusal": refusal(spec),
    }
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main()
