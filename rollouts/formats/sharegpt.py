"""ShareGPT conversations, with LLaMA-Factory's roles for tools or with Hermes tags."""

from rollouts.formats import Json, fields
from rollouts.formats.openai_chat import OpenAiChat, messages_key


class ShareGpt(OpenAiChat):
    generality = 0

    def recognises(self, record: Json) -> bool:
        key = messages_key(record)
        return key is not None and "from" in fields.list_at(record, key)[0]
