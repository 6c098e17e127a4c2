"""Between messages and token ids, through the model's own chat template.

An episode's ids only grow. Sampled ids are kept as they are, and only new text is tokenised: decoding and
encoding again would change ids, and some templates rewrite earlier turns.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from rollouts.dialects import Dialect, split_reasoning
from rollouts.dialects.native import NATIVE_DIALECTS
from rollouts.dialects.tags import TagDialect
from rollouts.episode import Message, ToolCall, ToolDefinition
from rollouts.errors import FieldRefusal
from trainer.tree import shared_prefix

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}\n\n{% endfor %}{{ 'Assistant:\n' if add_generation_prompt }}"
)
"""For base models, which have no template."""

# Plain ASCII, so that no template's JSON filter escapes them.
_MARK = "zq7mark4e1c9b52qz"
_BREAK = "zq7break4e1c9b52qz"
_CALL_ID = "call00000"  # Mistral's template insists on nine letters or digits
_QUESTION = Message(role="user", content="?")
_PROBE_TOOL = ToolDefinition(
    name="probe",
    description="Probe.",
    parameters={"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}},
)
_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>)?\s*</think>\s*")
_PROBE_CALL = ToolCall(name="probe", arguments=json.dumps({"text": _MARK}))


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        eos_ids: Iterable[int] = (),
        final_tags: Sequence[str] = (),
        *,
        thinking: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._switches = {} if thinking else {"enable_thinking": False}
        self._template = None if tokenizer.chat_template else PLAIN_TEMPLATE
        controls = [token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._control = re.compile("|".join(map(re.escape, controls)) or r"(?!)")
        self._inside_control = re.compile(f"(?={self._control.pattern})(.)", re.DOTALL)
        self._has_system_role = self._renders([Message(role="system", content=_MARK), _QUESTION])
        self.stop_ids = {*eos_ids, tokenizer.eos_token_id, *self._end_of_turn()} - {None}
        self.dialect: Dialect = self._native_dialect() or TagDialect(final_tags)

    def opening(self, messages: Sequence[Message], tools: Sequence[ToolDefinition]) -> list[int]:
        if not self._has_system_role and messages[0].role == "system":
            system, first, *rest = messages
            messages = [first.model_copy(update={"content": f"{system.content}\n\n{first.content}"}), *rest]
        return self.encode(self._render(messages, tools if self.dialect.native else ()))

    def continuation(self, last_sampled: int, replies: Sequence[Message]) -> list[int]:
        """The ids between one sampled turn and the next: its closing, the replies, and a new header."""
        if any(reply.role == "tool" for reply in replies):
            text = self._after_turn(self._render([*self._probe_exchange(), *replies], [_PROBE_TOOL]))
        else:
            answer = Message(role="assistant", content=_MARK)
            text = self._render([_QUESTION, answer, *replies]).partition(_MARK)[2]
        ids = self.encode(text)
        if last_sampled in self.stop_ids:
            # The model closed the turn itself. Templates may put a space before their closing token.
            closing = [index for index, token in enumerate(ids[:2]) if token in self.stop_ids]
            return ids[closing[0] + 1 :] if closing else ids
        return ids

    def turn(self, message: Message) -> list[int]:
        """The ids that the model would sample to write this, with the token that closes its turn."""
        tools = [_PROBE_TOOL] if self.dialect.native else []
        header = self._render([_QUESTION], tools)
        # A turn's own think tags are control tokens, where any that came from outside are not.
        thought, closed, rest = message.content.partition("</think>")
        reasoning = f"{self._inert(thought.removeprefix('<think>'))}</think>" if closed else ""
        opening = "<think>" if closed and not header.rstrip().endswith("<think>") else ""
        message = message.model_copy(update={"content": rest if closed else thought})
        text = _after(header, self._render([_QUESTION, message], tools, prompt=False))
        ids = self.encode(opening + reasoning + _EMPTY_THOUGHT.sub("", text) if closed else text)
        return ids[: next((index + 1 for index, token in enumerate(ids) if token in self.stop_ids), None)]

    def encode(self, text: str) -> list[int]:
        encode = self._tokenizer.encode
        return [token for part in text.split(_BREAK) for token in encode(part, add_special_tokens=False)]

    def decode(self, sampled: Sequence[int]) -> str:
        ids = sampled[:-1] if sampled and sampled[-1] in self.stop_ids else sampled
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id's text. A character split over several ids belongs to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._tokenizer.backend_tokenizer, token) or "" for token in ids]

    def _render(
        self, messages: Sequence[Message], tools: Sequence[ToolDefinition] = (), *, prompt: bool = True
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                [entry for message in messages for entry in self._entries(message)],
                tools=[{"type": "function", "function": self._inert(t.model_dump())} for t in tools] or None,
                chat_template=self._template,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._switches,
            )
        )

    def _entries(self, message: Message) -> list[dict[str, Any]]:
        entry: dict[str, Any] = {"role": message.role, "content": self._inert(message.content)}
        if message.role == "tool":
            entry["tool_call_id"] = _CALL_ID
        if message.tool_calls:
            functions = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in message.tool_calls]
            entry["tool_calls"] = [
                {"id": _CALL_ID, "type": "function", "function": self._inert(one)} for one in functions
            ]
        results = [Message(role="tool", content=c.result) for c in message.tool_calls if c.result is not None]
        return [entry, *(entry for result in results for entry in self._entries(result))]

    def _inert(self, value: Any) -> Any:
        """Put a break inside each control token, so that text from outside cannot forge a turn."""
        if isinstance(value, dict):
            return {key: self._inert(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._inert(item) for item in value]
        return self._inside_control.sub(rf"\1{_BREAK}", value) if isinstance(value, str) else value

    def _renders(self, messages: Sequence[Message]) -> bool:
        try:
            return _MARK in self._render(messages)
        except TemplateError:
            return False

    def _end_of_turn(self) -> list[int]:
        """The control token that closes an assistant's turn, which some models do not list as their EOS."""
        try:
            text = self._render([_QUESTION, Message(role="assistant", content=_MARK)], prompt=False)
        except TemplateError as error:
            raise FieldRefusal({"model.name": f"its chat template cannot be used: {error}"}) from error
        closing = self._control.match(text.partition(_MARK)[2].lstrip())
        return self.encode(closing[0])[-1:] if closing else []

    def _probe_exchange(self) -> list[Message]:
        return [_QUESTION, Message(role="assistant", content="", tool_calls=[_PROBE_CALL])]

    def _after_turn(self, text: str) -> str:
        """All from the token that closes the marked turn."""
        rest = text.partition(_MARK)[2]
        stops = (self._tokenizer.decode([token]) for token in self.stop_ids)
        return rest[min((rest.index(stop) for stop in stops if stop in rest), default=len(rest)) :]

    def _native_dialect(self) -> Dialect | None:
        """The dialect that reads back a call as this template writes it, if there is one."""
        try:
            header = self._render([_QUESTION], [_PROBE_TOOL])
            text = self._render(self._probe_exchange(), [_PROBE_TOOL], prompt=False)
        except (TemplateError, TypeError):
            return None
        if "probe" not in header or not self._after_turn(text):
            return None
        _, turn = split_reasoning(_after(header, text).removesuffix(self._after_turn(text)))
        for dialect in NATIVE_DIALECTS:
            requests = dialect.parse(turn, [_PROBE_TOOL]).requests
            if [(request.name, request.arguments) for request in requests] == [("probe", {"text": _MARK})]:
                return dialect
        return None


def _after(header: str, text: str) -> str:
    """A rendered turn, without what the prompt for it already holds."""
    # A header that ends in `<think>` shares the first letters of `<tool_call>`.
    return text[len(re.sub(r"<\w*\Z", "", text[: shared_prefix(header, text)])) :]
