"""A conversation with a served run, in the terminal."""

import sys

from apprentice.advice.audiences import TERMINAL
from apprentice.agents.calling import call
from apprentice.core.text import plain_text
from apprentice.episode import Message
from apprentice.errors import UserError
from apprentice.server.neutral import ModelRequest
from apprentice.server.web import ApiError
from apprentice.serving.service import Service


async def converse(service: Service, bare: bool, task: dict[str, str]) -> None:
    print("Type a message. /new starts again, and Ctrl-D ends.", file=sys.stderr)
    messages: list[Message] = []
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := await call(sys.stdin.readline)):
            return
        if line.strip() == "/new":
            messages = []
        elif line.strip():
            turn = [*messages, {"role": "user", "content": line.strip()}]
            asked = ModelRequest(service.names[not bare], turn, task=task)
            try:
                answer = await service.answer(asked, print, TERMINAL)
            except (ApiError, UserError) as error:
                cause = str(error).replace("the request's `task`", "--task NAME=VALUE")
                print(plain_text(f"Error: {cause}"), file=sys.stderr)
                continue
            print(plain_text(answer.message["content"]), flush=True)
            if answer.cut_off:
                print("(It reached a limit before it had finished.)", file=sys.stderr)
            messages = [*turn, answer.message]
