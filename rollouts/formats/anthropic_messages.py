"""Anthropic's Messages API. It differs from OpenAI's chat only in content blocks, which `content` reads."""

from rollouts.formats import Json
from rollouts.formats.openai_chat import OpenAiChat, with_request

_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use")


class AnthropicMessages(OpenAiChat):
    generality = 50

    def recognises(self, record: Json) -> bool:
        request = with_request(record)
        contents = (message.get("content") for message in request["messages"])
        blocks = (block for content in contents if isinstance(content, list) for block in content)
        named = "system" in request or any("input_schema" in tool for tool in request.get("tools") or ())
        return super().recognises(record) and (named or any(block.get("type") in _BLOCKS for block in blocks))
