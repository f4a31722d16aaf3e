"""Read chats from JSON Lines files. Each line has one of four forms, and a file may mix them.

{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}
{"prompt": "...", "completion": "..."}
{"instruction": "...", "input": "...", "output": "..."}
{"text": "..."}
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..json_lines import JSON_LINES_SUFFIXES, line_error, read_json_lines
from ..text import format_list, sanitize

Message = dict[str, Any]  # As a chat template takes it: "role", "content" and any tool calls.

CHAT_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")
ROLES = ("system", "developer", "user", "assistant", "tool")
TOOL_KEYS = ("tool_calls", "tool_call_id", "name")
FORMS = "messages; or prompt and completion; or instruction and output; or text"


@dataclass(frozen=True)
class Chat:
    """One line of a file of chats: a conversation, or else a plain text.

    Attributes:
        messages: The turns of the conversation.
        answers: The positions of the messages that the model learns to write.
        tools: The descriptions of the functions that the assistant may call.
        text: A plain text, all of which the model learns to write.
    """

    messages: Sequence[Message] = ()
    answers: Sequence[int] = ()
    tools: Sequence[Any] | None = None
    text: str = ""

    def encode(self, *, with_answers: bool) -> bytes:
        """Return the chat's content as bytes, which do not depend on its form in the file."""
        messages = [
            message
            for position, message in enumerate(self.messages)
            if with_answers or position not in self.answers
        ]
        answers = list(self.answers) if with_answers else None
        return json.dumps([messages, answers, self.tools, self.text], sort_keys=True).encode()


def read_chats(path: Path, *, needs_answers: bool = True) -> Iterator[tuple[int, Chat]]:
    """Yield the line number and the chat of each line in a JSON Lines file.

    Raises:
        InputError: If a line is not a chat or, with `needs_answers`, has no answer.
    """
    # A number is a text here, so an answer of 1.50 must stay as it is written.
    for number, record in read_json_lines(path, parse_float=_NumberAsWritten):
        try:
            chat = _parse({key: value for key, value in record.items() if value is not None})
            if needs_answers and not (chat.answers or chat.text):
                raise ValueError("it has no answer to learn from. Add one, or delete the line.")
        except ValueError as error:
            raise line_error(path, number, str(error)) from None
        yield number, chat


def find_chat_files(path: Path) -> list[Path]:
    """Return the files of chats in a folder in the order of their names, or else `path` itself."""
    if not path.is_dir():
        return [path]
    files = sorted(
        (file for file in path.glob("[!.]*") if file.suffix.lower() in CHAT_SUFFIXES),
        key=lambda file: file.name,
    )
    if not files:
        raise InputError(f"{path} has no .jsonl file. Put one into it for each site.")
    if len({file.stem for file in files}) < len(files):
        raise InputError(f"Two files in {path} differ only in their suffix. Rename or remove one.")
    return files


class _NumberAsWritten(float):
    """A JSON number with a fraction, which converts back to the text that the file has for it."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _parse(record: dict[str, Any]) -> Chat:
    """Convert a line's object to a chat, or raise ValueError with a message for the user."""
    if "messages" in record:
        context, turns = [], _turns(record, "messages")
    elif "instruction" in record:
        parts = (_text(record.get(key, ""), key) for key in ("instruction", "input"))
        context = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
        turns = _turns(record, "output", "assistant")
    elif "prompt" in record:
        context = _turns(record, "prompt", "user")
        turns = _turns(record, "completion", "assistant")
    elif "text" in record:
        return Chat(text=_text(record["text"], "text"))
    else:
        keys = sanitize(format_list(record, 5), 200) or "none"
        raise ValueError(f"its keys are {keys}. A chat has {FORMS}. Rename the keys.")

    turns_start = len(context)
    messages = [_message(turn) for turn in (*context, *turns)]
    answers = [
        position
        for position, turn in enumerate(turns, turns_start)
        if _is_answer(messages[position]) and turn.get("weight") != 0
    ]
    if answers[:1] == [0]:  # A greeting that opens the conversation answers nothing.
        del answers[0]
    if record.get("system"):
        messages.insert(0, {"role": "system", "content": _text(record["system"], "system")})
        answers = [position + 1 for position in answers]
    return Chat(messages, answers, record.get("tools") or None)


def _turns(record: dict[str, Any], key: str, role: str = "") -> list[Any]:
    """Return the list of chat messages that a line of JSON has under a key.

    If `role` is given, a plain text is accepted as one message from that role.
    """
    value = record.get(key, [])
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return value
    if not role:
        raise ValueError(f"{key} is not a list of messages. Give each a role and a content.")
    return [{"role": role, "content": _text(value, key)}]


def _message(turn: dict[str, Any]) -> Message:
    """Check one message of a conversation, and return the part that a chat template reads."""
    role = str(turn.get("role", "missing")).strip().lower()
    if role not in ROLES:
        raise ValueError(f"a message's role is {sanitize(role, 40)}. Use {format_list(ROLES)}.")
    tool_use = {key: turn[key] for key in TOOL_KEYS if turn.get(key)}
    content = turn.get("content")
    if content is None and "tool_calls" in tool_use:
        content = ""
    if isinstance(content, list):  # OpenAI's form, with one object for each text or image.
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(_text(text, "a part of a message") for text in texts)
    return {"role": role, "content": _text(content, "a message's content"), **tool_use}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"] or "tool_calls" in message)


def _text(value: object, name: str) -> str:
    """Return a JSON string or number as valid Unicode, or "" if it is only white space."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{name} is not a text. Write it in quotes.")
    # A log that was cut in the middle of an emoji has half of a surrogate pair. It becomes "?".
    text = str(value).encode(errors="replace").decode()
    return text if text.strip() else ""
