"""What `apply_chat_template` does inside, which Transformers does not promise to keep.

It offers no way to prepare one message, or to encode one part of a prompt. `Renderer.of` checks
these against it, and does without them if they differ.
"""

from typing import Any

from jinja2 import Environment


class Internals:
    def __init__(self, tokenizer: Any, source: str):
        from transformers.utils import chat_template_utils  # it loads torch

        self._utils: Any = chat_template_utils
        self.environment: Environment = self._utils._compile_jinja_template(source).environment
        self.mark: str = self._utils._CONTROL_TOKEN_START
        """It stands before a control token that a message has spelt out."""
        self._marks = (self.mark, self._utils._CONTROL_TOKEN_END)
        control_tokens = tokenizer._get_control_tokens(source)
        self._control_tokens = self._utils._get_control_token_patterns(control_tokens)[0]

    def message(self, message: Any) -> Any:
        """As the template gets it."""
        messages = self.data(self._utils._normalize_chat_messages([message]))
        return self._utils._alias_reasoning_fields(messages)[0]

    def data(self, value: Any) -> Any:
        """Plain JSON, with marks around the control tokens in its texts."""
        marked = self._utils.mark_control_tokens(value, self._control_tokens)
        return self._utils._plain_template_data(marked)

    def has_marks(self, text: str) -> bool:
        return any(mark in text for mark in self._marks)
