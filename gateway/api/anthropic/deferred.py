"""Tools with `defer_loading`, which a `tool_reference` block loads later in the chat.

Such a tool is described where it is loaded. Listing it with the others would change the prompt's start.
"""

from collections.abc import Iterator

from backends.protocol import worker_pb2 as pb
from gateway.api.anthropic.content import ContentBlock, Message
from gateway.api.common.foreign import Foreign
from gateway.api.common.tools import loaded_tool_text


class DeferredTools:
    def __init__(self, chat: pb.Chat) -> None:
        self._chat = chat
        self._unloaded = {tool.name: tool for tool in chat.tools if tool.deferred}

    def described(self, message: Message) -> Message:
        """The message with each tool's definition in place of the first reference to it."""
        if not self._unloaded:
            return message
        return message.model_copy(update={"content": list(self._described(message.content))})

    def _described(self, blocks: list[ContentBlock | Foreign]) -> Iterator[ContentBlock | Foreign]:
        for block in blocks:
            if isinstance(block, Foreign):
                yield block
            elif block.type == "tool_result":
                yield block.model_copy(update={"content": list(self._described(block.content))})
            elif block.type == "tool_reference" and block.tool_name in self._unloaded:
                text = loaded_tool_text(self._unloaded.pop(block.tool_name))
                yield ContentBlock.model_validate({"type": "text", "text": text})
            else:
                yield block

    def drop_unloaded(self) -> None:
        """The model cannot call a tool that it has not been told of, unless the request forces that."""
        chat = self._chat
        used = {call.name for message in chat.messages for call in message.tool_calls}
        tools = []
        for tool in chat.tools:
            if tool.name == chat.forced_tool or (tool.name in self._unloaded and tool.name in used):
                # A tool that was called may have lost its reference, so only the list can describe it.
                tool.deferred = False
            elif tool.name in self._unloaded:
                continue
            tools.append(tool)
        del chat.tools[:]
        chat.tools.extend(tools)
