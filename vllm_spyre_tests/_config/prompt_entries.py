"""Read one entry of a JSON prompt file: a text, a conversation, or an OpenAI batch request."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from vllm_spyre_tests._base.errors import UsageError

NAMES = ("prompt", "text", "question", "instruction", "input", "messages", "conversations")
"""A key or a column with one of these names holds the prompt."""
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant"}
"""This maps the speakers of ShareGPT's format, which has `from` and `value`, to OpenAI's roles."""


class Conversation(str):
    """A conversation, joined into one text. A model with a chat template gets its `messages`."""

    messages: tuple[dict[str, str], ...]

    @classmethod
    def of(cls, messages: Sequence[dict[str, str]]) -> Self:
        conversation = cls("\n".join(message["content"] for message in messages))
        conversation.messages = tuple(messages)
        return conversation


def name_among(names: Iterable[str], where: str) -> str:
    """Return the one of these keys or columns that holds the prompt."""
    names = list(names)
    usual = [name for name in names if name.strip().lower() in NAMES]
    usual = [name for name in usual if name.strip().lower() == "prompt"] or usual
    if len(usual) != 1:
        shown = f"{usual or names}"[:200]
        raise UsageError(
            f'{where}: it is not clear which of {shown} is the prompt. Call it "prompt"'
        )
    return usual[0]


def is_message(value: Any) -> bool:
    forms = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return isinstance(value, dict) and any(keys <= value.keys() for keys in forms)


def prompts_of(entry: Any, where: str) -> list[str]:
    """Return the prompts in one entry. A request to the completions endpoint may hold several."""
    if isinstance(entry, dict):
        if "prompt" not in entry and isinstance(entry.get("body"), dict):
            entry = entry["body"]  # an OpenAI batch request
        entry = entry[name_among(entry, where)]
    if isinstance(entry, list) and all(map(is_message, entry)):
        return [_conversation(entry, where)]
    return [_text(part, where) for part in (entry if isinstance(entry, list) else [entry])]


def _text(value: Any, where: str) -> str:
    if not (isinstance(value, str) and value):
        hint = " Token ids go in a scenario file." if isinstance(value, int) else ""
        raise UsageError(f"{where}: a prompt must be a string that is not empty.{hint}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where}: the text has half of a surrogate pair") from None
    return value


def _conversation(turns: list[dict[str, Any]], where: str) -> Conversation:
    """Return the conversation up to the user's last turn, since what follows is the answer."""
    roles = [str(turn.get("role", turn.get("from"))) for turn in turns]
    roles = [_ROLES.get(role, role) for role in roles]
    if "user" not in roles:
        raise UsageError(f"{where}: this conversation has no turn of the user's")
    end = len(roles) - roles[::-1].index("user")
    return Conversation.of(
        [
            {"role": _text(role, where), "content": _content(turn, where)}
            for role, turn in zip(roles[:end], turns, strict=False)
        ]
    )


def _content(turn: dict[str, Any], where: str) -> str:
    content = turn.get("content", turn.get("value"))
    if turn.get("tool_calls"):
        raise UsageError(f"{where}: a message may hold only text, and this one calls a tool")
    if not isinstance(content, list):
        return "" if content == "" else _text(content, where)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise UsageError(f"{where}: a message may hold only text. Images go in a scenario file")
    return "\n".join(_text(part.get("text"), where) for part in content)
