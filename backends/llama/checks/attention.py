"""Prints as JSON whether a worker would use the attention kernel, in a process of its own."""

import json

from backends.llama.attention.choice import verified
from backends.llama.attention.hook import Unavailable


def main() -> None:
    try:
        answer = {"instruction_set": verified()[1]}
    except Unavailable as error:
        answer = {"cause": error.cause, "remedy": error.remedy}
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main()
