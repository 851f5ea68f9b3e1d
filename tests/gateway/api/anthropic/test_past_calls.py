import json

import pytest

from backends.protocol import worker_pb2 as pb
from gateway.api.anthropic.past_calls import restore_argument_order

EDIT = {"properties": {"path": {}, "text": True, "all": {"default": False}}}


@pytest.mark.parametrize(
    ("schema", "sent", "order"),
    [
        (EDIT, {"all": False, "path": "a", "other": 1, "text": "b"}, ["path", "text", "all", "other"]),
        # Only the model can have written these.
        (EDIT, {"all": True, "path": "a"}, ["all", "path"]),
        (EDIT, {"text": "b", "path": "a", "all": False}, ["text", "path", "all"]),
        (EDIT, {}, []),
        ({"properties": ["all"]}, {"all": False, "path": "a"}, ["all", "path"]),
        (None, {"all": False, "path": "a"}, ["all", "path"]),
    ],
)
def test_a_default_that_was_put_first_goes_to_its_place_in_the_schema(schema, sent, order):
    call = pb.ToolCall(id="1", name="edit", arguments_json=json.dumps(sent))
    chat = pb.Chat(messages=[pb.Message(role="assistant", tool_calls=[call])])
    restore_argument_order(chat, {"edit": schema})
    restored = json.loads(chat.messages[0].tool_calls[0].arguments_json)
    assert (restored, list(restored)) == (sent, order)
