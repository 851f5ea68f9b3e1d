"""The failure that a conversion reports."""

from typing import Final

USE_A_GGUF: Final = "Pull a ready-made GGUF of this model instead, as owner/repo:Q4_K_M"
FETCH_AGAIN: Final = "Download the model again"


class ConversionError(Exception):
    """A failure the user can act on. Cause and remedy are sentences without a closing full stop."""

    def __init__(self, cause: str, remedy: str, code: str = "invalid_request") -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause = cause
        self.remedy = remedy
        self.code = code
