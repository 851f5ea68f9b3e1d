"""Seeded prompts. Each starts with a random number, so that no cache has seen it."""

from pydoc_data.topics import topics
from random import Random
from typing import Any, Final

from benchmarks.chat import Message, said

_PROSE: Final = [word for _, page in sorted(topics.items()) for word in page.split()]
THEMES: Final = (
    "a harbour",
    "a desert",
    "a clock",
    "a library",
    "a storm",
    "a canal",
    "a beehive",
    "a train",
)
_NOUNS: Final = ("name", "email", "street", "city", "country", "phone", "balance", "status", "rank", "notes")

_REVIEW_FIELDS: Final = {
    "product_department": {"enum": ["kitchen_appliances", "garden_furniture", "office_supplies"]},
    "overall_impression": {"enum": ["pleased", "indifferent", "annoyed"]},
    "would_order_it_again": {"type": "boolean"},
    "complains_about_delivery": {"type": "boolean"},
    "suggested_star_rating": {"type": "integer", "minimum": 1, "maximum": 5},
    "short_headline_text": {"type": "string", "maxLength": 40},
}
REVIEW_SCHEMA: Final[dict[str, Any]] = {
    "type": "object",
    "properties": _REVIEW_FIELDS,
    "required": list(_REVIEW_FIELDS),
    "additionalProperties": False,
}


def _label(random: Random) -> str:
    return f"{random.randrange(10**5, 10**6)}"


def prose(random: Random, words: int) -> str:
    first = random.randrange(len(_PROSE) - words)
    return " ".join([f"Page {_label(random)}.", *_PROSE[first : first + words]])


def story_request(random: Random) -> list[Message]:
    return [said("user", f"Story {_label(random)}. Tell a long story about {random.choice(THEMES)}.")]


def review_request(random: Random) -> list[Message]:
    text = f"Review {_label(random)}: my poster of {random.choice(THEMES)} came late. Describe it in JSON."
    return [said("user", text)]


def rename_request(random: Random) -> list[Message]:
    nouns = random.sample(_NOUNS, 7)
    lines = ["class Client:", f"    def __init__(self, {', '.join(nouns)}):"]
    code = "\n".join(lines + [f"        self.{noun} = {noun}" for noun in nouns])
    return [said("user", f"```python\n{code}\n```\nRename the class Client to Customer. Give the code.")]
