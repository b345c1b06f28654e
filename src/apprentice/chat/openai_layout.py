"""A message in OpenAI's layout, which has arguments as JSON text."""

import json
from copy import deepcopy

from apprentice.episode import Message


def to_openai(message: Message) -> Message:
    result = deepcopy(message)
    for call in result.get("tool_calls", []):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    if result.get("tool_calls"):
        result["content"] = result["content"] or None
    return result
