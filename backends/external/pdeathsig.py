"""`python pdeathsig.py PROGRAM ARGUMENT...` becomes the program, which Linux kills when its parent ends."""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1
# What a shell returns for a file that it cannot run.
CANNOT_RUN = 126

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(sys.argv[1], sys.argv[1:])
    except OSError as error:
        print(f"{sys.argv[1]} cannot be run: {error.strerror}", file=sys.stderr)
        sys.exit(CANNOT_RUN)
