"""The built-in texts: one to calibrate on, and another to evaluate on. They share no passage.

Both were written for this project by a language model. Prose, code, data and chats take turns, so
that any few windows hold a little of each.
"""

from typing import TypeAlias

Chat: TypeAlias = tuple[str, str]
"""What a user asks, and what the assistant answers."""

Passage: TypeAlias = str | Chat
