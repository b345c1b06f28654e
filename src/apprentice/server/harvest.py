"""Served episodes and their feedback, as tasks and demonstrations for the next run."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import closing
from pathlib import Path

from apprentice.chat.messages import assistant_message
from apprentice.episode import Message
from apprentice.errors import UserError
from apprentice.runs.files import atomically
from apprentice.runs.run import Run
from apprentice.server.journal import Journal


def harvest(run: Run, folder: Path, min_score: float) -> Counter[str]:
    """An answer is known if a caller corrected or approved it, or the expert gave it."""
    if not run.journal_file.exists():
        raise UserError(f"{run.path} has not been served yet.")
    if folder.exists():
        raise UserError(f"{folder} already exists. Choose a new folder.")
    counts: Counter[str] = Counter()
    with closing(Journal(run.journal_file)) as journal, atomically(folder) as partial:
        partial.mkdir()
        with (
            (partial / "tasks.jsonl").open("w", encoding="utf-8") as tasks,
            (partial / "demonstrations.jsonl").open("w", encoding="utf-8") as demonstrations,
        ):
            for name, served, score, correction in journal.replies():
                counts["replies"] += 1
                *prompt, reply = served.messages
                reply = assistant_message(correction) if correction else reply
                is_good = served.by_expert if score is None else score >= min_score
                if not (correction or is_good):
                    continue
                if served.task and reply["content"] and "tool_calls" not in reply:
                    task = served.task | {"id": name, "answer": reply["content"]}
                    tasks.write(json.dumps(task) + "\n")
                    counts["tasks"] += 1
                # Imitating the expert's answer would teach the agent to guess where it should ask.
                if prompt and not served.by_expert and (reply["content"] or "tool_calls" in reply):
                    own = 1 if correction else served.own_replies
                    shown = {"messages": _weighted([*prompt, reply], own), "tools": served.tools}
                    demonstrations.write(json.dumps(shown) + "\n")
                    counts["demonstrations"] += 1
    return counts


def _weighted(messages: list[Message], approved: int) -> list[Message]:
    """Only the last replies were approved. Those before them are context."""
    for message in [m for m in messages if m["role"] == "assistant"][:-approved]:
        message["weight"] = 0
    return messages
