"""An agent in a process of its own."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryFile

from apprentice.errors import UserError


async def output_of(
    command: Sequence[str | os.PathLike[str]], given: str, env: Mapping[str, str]
) -> str:
    if isinstance(command, str):
        raise UserError('A command is a list, such as ["node", "agent.js"].')
    # Files, since a helper that it leaves behind would hold a pipe open.
    with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin.write(given.encode())
        stdin.seek(0)
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=True
            )
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"Cannot start {command[0]}: {error.strerror}.") from None
        try:
            await process.wait()
        finally:
            with suppress(ProcessLookupError):  # with all that it started
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        if process.returncode:
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - 4000))
            cause = stderr.read().decode(errors="replace")
            raise RuntimeError(f"{command[0]} exited with {process.returncode}:\n{cause}")
        stdout.seek(0)
        return stdout.read().decode(errors="replace").strip()
