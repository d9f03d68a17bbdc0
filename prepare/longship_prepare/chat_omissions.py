"""Finds the parts of a conversation that a template drops, or writes in another turn.

Searching the rendered text for each part would miss escaped text, and would find a short one
anywhere. So a copy is rendered in which each part carries a unique tag.
"""

import re
from itertools import chain
from typing import Any

from longship_prepare.chat_template import Rendering
from longship_prepare.conversation import Conversation
from longship_prepare.messages import REASONING_KEYS, Message

TAG_PREFIX = "80417392650"  # digits survive escaping and changes of case
TAG = re.compile(rf"{TAG_PREFIX}\d{{9}}")
# Templates split content at markup such as </think>, and keep only some of the fragments.
MARKUP = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\])")
REASONING_BLOCK = re.compile(r"\s*<think>.*</think>\s*", re.DOTALL)


def _format_tag(number: int) -> str:
    return f"{TAG_PREFIX}{number:09}"


def _append_tag(text: str, tag: str) -> str:
    stripped = text.rstrip()
    return stripped + tag + text[len(stripped) :]


class TaggedConversation:
    def __init__(self, conversation: Conversation) -> None:
        self._descriptions: dict[str, str] = {}  # of the parts that must be rendered, by tag
        roles = [message["role"] for message in conversation.messages]
        last_turn = max(i for i, role in enumerate(roles) if role in ("user", "assistant"))
        self.tools = conversation.tools and [self._tag_tool(tool) for tool in conversation.tools]
        self.messages: list[Message] = []
        self._assistant_tags: set[str] = set()
        for index, message in enumerate(conversation.messages):
            first_number = len(self._descriptions)
            self.messages.append(self._tag_message(message, index + 1, index == last_turn))
            if message["role"] == "assistant":
                numbers = range(first_number, len(self._descriptions))
                self._assistant_tags.update(map(_format_tag, numbers))

    def is_traced(self, rendering: Rendering) -> bool:
        """Returns whether the assistant's iterations write all of its parts, and no others."""
        found: set[str] = set()
        for iteration in rendering.iterations:
            if iteration.message["role"] == "assistant":
                bounds = [iteration.start, *chain(*iteration.gaps), iteration.end]
                for start, end in zip(bounds[::2], bounds[1::2], strict=True):
                    found.update(TAG.findall(rendering.text, start, end))
        return found == self._assistant_tags

    def find_omission(self, text: str) -> str | None:
        """Describes the first part that `text`, the rendering of this copy, lacks."""
        found = set(TAG.findall(text))
        return next((part for tag, part in self._descriptions.items() if tag not in found), None)

    def _make_tag(self, description: str) -> str:
        tag = _format_tag(len(self._descriptions))
        self._descriptions[tag] = description
        return tag

    def _tag_fragments(self, text: str, description: str) -> str:
        fragments = MARKUP.split(text)
        for index in range(0, len(fragments), 2):
            if fragments[index].strip():
                fragments[index] = _append_tag(fragments[index], self._make_tag(description))
        return "".join(fragments)

    def _tag_data(self, value: Any, description: str) -> Any:
        tag = self._make_tag(description)
        if isinstance(value, dict):
            return value | {tag: tag}
        return [*value, tag] if isinstance(value, list) else _append_tag(value, tag)

    def _tag_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tag_tool(tool["function"])}
        if isinstance(tool.get("name"), str):
            return tool | {"name": self._tag_data(tool["name"], '"tools"')}
        return tool

    def _tag_content(self, message: Message, name: str, is_last_turn: bool) -> Any:
        content, description = message["content"], f"the content of {name} ({message['role']})"
        if not isinstance(content, str):
            return self._tag_data(content, description)
        if message["role"] != "assistant":
            tagged = self._tag_fragments(content, description)
            return tagged if tagged != content else self._tag_data(content, description)
        # What precedes markup may be reasoning, which only the last turn must keep.
        if not REASONING_BLOCK.fullmatch(content):
            content = self._tag_data(content, description)
        if is_last_turn and MARKUP.search(content):
            return self._tag_fragments(content, f"the reasoning in the content of {name}")
        return content

    def _tag_message(self, message: Message, number: int, is_last_turn: bool) -> Message:
        tagged, name = dict(message), f"message {number}"
        if str(message.get("content", "")).strip():
            tagged["content"] = self._tag_content(message, name, is_last_turn)
        if is_last_turn and (reasoning := message.get(REASONING_KEYS[0], "")).strip():
            reasoning = self._tag_data(reasoning, f"the reasoning of {name}")
            tagged |= dict.fromkeys(REASONING_KEYS, reasoning)
        if "tool_calls" in message:
            tagged["tool_calls"] = [
                self._tag_call(call, f"tool call {index + 1} of {name}")
                for index, call in enumerate(message["tool_calls"])
            ]
        return tagged

    def _tag_call(self, call: dict[str, Any], description: str) -> dict[str, Any]:
        arguments = self._tag_data(call["function"]["arguments"], description)
        return call | {"function": call["function"] | {"arguments": arguments}}
