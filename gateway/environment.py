"""The environment of a child process, such as a worker or the converter: the gateway's, without secrets."""

import os
import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|TOKEN(?!I[SZ])|(API|ADMIN)_KEY|(KEY|CREDENTIAL)S?\d*(_|$)|(^|_)(AUTH|PAT|PASS)(_|$)",
    re.IGNORECASE,
)
# The server's own settings are of no use to a child, and their URLs may hold tokens.
_SETTING_NAME = re.compile(r"LLAMAYARD_|LOCALAI_|GALLERIES$|PRELOAD_MODELS|MODELS$")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))


def child_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in inherited.items()
        if not is_secret(name, value) and not _SETTING_NAME.match(name)
    }
    # Compiling every module anew would double the time of each start.
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    if paths := kept.get("PYTHONPATH"):
        # A worker starts in another folder.
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    defaults = {
        # numpy would start a spinning thread for each of the host's cores.
        "OPENBLAS_NUM_THREADS": "1",
        "GRPC_VERBOSITY": "ERROR",
        # With huge pages the KV pool is cleared in a third of the time, and read faster.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    }
    fixed = {
        "PYTHONUNBUFFERED": "1",
        # On an assert ggml would start gdb and wait for it, so that a crash looks like a stall.
        "GGML_NO_BACKTRACE": "1",
    }
    return defaults | kept | fixed
