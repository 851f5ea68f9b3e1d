"""Templates that list tools, as SmolLM3's does, but have no way to write an earlier call."""

from backends.prompt import render_text
from tests.backends.prompt.support import Reply, chat, message, read, spec, tool

TOOLS = [tool("get_time", {"type": "object", "properties": {}})]
CALL = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
LOOP = ["When?", message("assistant", calls=[("get_time", {})]), message("tool", "Noon")]


def listing_template(example):
    return spec(
        "{% if tools %}Own listing: {{ tools | string }} Call so: " + example + "{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    )


def test_a_listing_that_asks_for_a_known_format_is_used_and_calls_are_written_as_text():
    model = listing_template('<tool_call>\n{"name": <function-name>, "arguments": <object>}\n</tool_call>')
    first, second = (render_text(model, chat(*turns, tools=TOOLS)) for turns in (LOOP[:1], LOOP))
    assert first.startswith("Own listing: ") and first.count("Does get_time") == 1
    assert second == f"{first}{CALL}[user]Result of get_time:\nNoon[assistant]"
    assert read(model, chat(tools=TOOLS), CALL) == Reply(calls=[("get_time", {})], finish="tool_calls")


def test_a_listing_that_asks_for_an_unknown_format_is_replaced():
    text = render_text(listing_template("<tool_call><invoke name=NAME/></tool_call>"), chat(tools=TOOLS))
    assert "Own listing" not in text and text.startswith("[system]You can call these tools:")
