"""A validator for text fields that must hold more than white space."""

from typing import Final

from pydantic import AfterValidator


def _refuse_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank")
    return text


NOT_BLANK: Final = AfterValidator(_refuse_blank)
