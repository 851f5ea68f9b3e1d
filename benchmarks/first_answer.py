"""The wait from a fresh clone to a first answer: `make run` with empty caches, then one chat.

Standard library only, so that it can time any revision before anything is installed.
"""

import argparse
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Final

ROOT: Final = Path(__file__).resolve().parent.parent
DEADLINE_S: Final = 3600
CHAT: Final = {"model": "smollm2", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}


def first_answer(make: subprocess.Popen[bytes], port: int) -> str:
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(CHAT).encode()
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + DEADLINE_S
    while make.poll() is None and time.monotonic() < deadline:
        try:
            with opener.open(request, timeout=120) as reply:
                return str(json.load(reply)["choices"][0]["message"]["content"])
        except urllib.error.HTTPError as error:
            sys.exit(f"The server answered {error.code}: {error.read().decode()}")
        except urllib.error.URLError:
            time.sleep(0.25)
    sys.exit("`make run` did not start a server.")


def measure(revision: str, folder: Path) -> None:
    clone = folder / "clone"
    subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, clone], check=True)
    subprocess.run(["git", "-C", clone, "checkout", "-q", revision], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {
        "XDG_CACHE_HOME": str(folder / "cache"),
        "XDG_STATE_HOME": str(folder / "state"),
        "LLAMAYARD_ADDRESS": f"127.0.0.1:{port}",
    }
    started = time.monotonic()
    with subprocess.Popen(["make", "run"], cwd=clone, env=env, start_new_session=True) as make:
        try:
            answer = first_answer(make, port)
            wall_s = time.monotonic() - started
        finally:
            if make.poll() is None:
                os.killpg(make.pid, signal.SIGTERM)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{revision}: {usage.ru_utime + usage.ru_stime:.0f} CPU seconds, {wall_s:.0f} s to {answer!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--keep", type=Path, help="a new folder in which the clone and its caches stay")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(arguments.revision, (arguments.keep or Path(scratch)).resolve())


if __name__ == "__main__":
    main()
