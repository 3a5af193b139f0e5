"""Turns conversations into examples in which only the assistant's words are targets.

Most chat templates do not mark the assistant's turns, and many write a turn differently once
another follows it. So each turn is found in the finished text: the conversation is written again
with that turn replaced, and what differs is the turn.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from .packing import UNSCORED

Message = dict[str, Any]
_PLACEHOLDER = "\ue000"  # For private use, so no text begins or ends with it.
_QUESTION: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": _PLACEHOLDER}


class Conversation(NamedTuple):
    messages: list[Message]
    prompt_turns: int = 0
    """The first so many messages are context, whoever speaks in them."""
    tools: list[Any] | None = None


class Completion(NamedTuple):
    """Plain text, to which no template is applied."""

    prompt: str
    completion: str


class Rendered(NamedTuple):
    text: str
    targets: list[tuple[int, int]]
    """Where each begins and ends in the text."""


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        adds_start = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        self._start = tokenizer.bos_token if adds_start else ""
        self._end = tokenizer.eos_token or ""
        self._habits: tuple[re.Pattern[str], bool] | None = None

    def render(self, chat: Conversation | Completion) -> Rendered:
        """Raises whatever the template raises."""
        if isinstance(chat, Completion):
            prompt = self._start + chat.prompt.removeprefix(self._start)
            text = prompt + chat.completion.removesuffix(self._end) + self._end
            return Rendered(text, [(len(prompt), len(text))])
        self._habits = end_of_turn, has_prompt = self._habits or self._learn_habits()
        text, targets = self._write(chat.messages, chat.tools), []
        for number, message in enumerate(chat.messages):
            if message["role"] != "assistant" or number < chat.prompt_turns:
                continue
            before, after = chat.messages[:number], chat.messages[number + 1 :]
            other = self._write([*before, _ANSWER, *after], chat.tools)
            if other == text:  # The template leaves this turn out.
                continue
            start = _shared_start(text, other)
            end = len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
            # When it is asked, the model writes all that follows this.
            asked = self._write(before, chat.tools, add_generation_prompt=True) if before else text
            if text.startswith(asked) and (has_prompt or text[len(asked) : start].isspace()):
                start = min(start, len(asked))
            if closing := end_of_turn.match(text, end):
                end = closing.end()
            elif not text[end:].strip():  # With no end token, the model would never learn to stop.
                text, end = text[:end] + self._end, end + len(self._end)
            targets.append((start, end))
        return Rendered(text, targets)

    def encode(self, chats: Sequence[Rendered]) -> list[list[int]]:
        """Each example ends with its last target, since what follows that teaches nothing."""
        encoded = self.tokenizer(
            [chat.text for chat in chats],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        return [
            up_to_last_target(
                [
                    token if any(a < end and start < b for a, b in targets) else token | UNSCORED
                    for token, (start, end) in zip(tokens, offsets, strict=True)
                ]
            )
            for (_, targets), tokens, offsets in zip(
                chats, encoded.input_ids, encoded.offset_mapping, strict=True
            )
        ]

    def _learn_habits(self) -> tuple[re.Pattern[str], bool]:
        """What may end a turn, and whether the template can begin the assistant's."""
        closing = self._write([_QUESTION, _ANSWER]).partition(_PLACEHOLDER)[2].split()[:1]
        added = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        ends = "|".join(map(re.escape, [*added, *closing])) or "(?!)"
        asked = self._write([_QUESTION], add_generation_prompt=True)
        return re.compile(rf"\s*({ends})"), not self._write([_QUESTION]).startswith(asked)

    def _write(
        self, messages: list[Message], tools: list[Any] | None = None, **options: bool
    ) -> str:
        return str(
            self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        )


def _shared_start(one: str, other: str) -> int:
    """How many characters the two begin with alike."""
    return bisect_left(range(len(one)), True, key=lambda at: not other.startswith(one[: at + 1]))


def up_to_last_target(tokens: list[int]) -> list[int]:
    """Empty if there is none. Nothing predicts the first token, so that is no target."""
    last = next((at for at in range(len(tokens) - 1, 0, -1) if not tokens[at] & UNSCORED), -1)
    return tokens[: last + 1]
