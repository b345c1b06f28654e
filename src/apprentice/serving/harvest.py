"""Served episodes and their feedback, as tasks and demonstrations for the next run."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from apprentice.advice.audiences import EVERYONE, NOBODY, is_known
from apprentice.advice.briefing import recalled_line
from apprentice.advice.confidence.policy import CANNOT_ACT
from apprentice.advice.memory import Entry, Memory
from apprentice.chat.messages import assistant_message
from apprentice.core.files import atomically
from apprentice.core.seeds import digest
from apprentice.core.text import folded
from apprentice.episode import Message
from apprentice.errors import UserError
from apprentice.runs.run import Run
from apprentice.serving.answers import CANNOT_ANSWER
from apprentice.serving.journal import Journal, Served

Harvested = Iterator[tuple[str, dict[str, Any] | None]]
"""What each thing counts as, with its record if it is a task or a demonstration."""

_LABELS = ("stream_field", "memory_scope", "curriculum_field")
"""Settings that name a field which every task must have."""


def harvest(run: Run, folder: Path, min_score: float, with_private: bool = False) -> Counter[str]:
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
            for kind, record in _Harvest(run, journal, min_score, with_private).everything():
                counts[kind] += 1
                if record:
                    file = demonstrations if kind == "demonstrations" else tasks
                    file.write(json.dumps(record) + "\n")
    return counts


class _Harvest:
    def __init__(self, run: Run, journal: Journal, min_score: float, with_private: bool):
        self.settings, self.journal = run.info["settings"], journal
        self.min_score, self.with_private = min_score, with_private
        file = run.served_memory_file
        self.has_memory = file.exists()
        entries = Memory.open(file).entries() if self.has_memory else ()
        self.answers = {e.subject: e.text for e in entries if e.kind == "answer"}
        self.texts = {(folded(text), subject[1:]) for subject, text in self.answers.items()}
        self.private: set[str] = set()
        """Replies that a caller may send back, as the history of a later request."""
        self.replied: set[str] = set()

    def everything(self) -> Harvested:
        for name, served, score, correction in self.journal.replies():
            yield "replies", None
            *prompt, reply = served.messages
            history = {m["content"] for m in prompt if m["role"] == "assistant"}
            if served.is_private or history & self.private:
                served = replace(served, is_private=True)
                self.private |= {reply["content"], correction or ""} - {""}
            elif correction and _is_own(served) and not served.shares_all:
                served = replace(served, is_private=True)
                self.private.add(correction)
            advice = [*served.advice, *[reply["content"]] * served.by_expert]
            self.replied |= {digest(served.task or None, text) for text in advice}
            if correction or (served.by_expert if score is None else score >= self.min_score):
                yield from self._from_reply(name, served, correction)
        yield from self._late_answers()

    def _from_reply(self, name: str, served: Served, correction: str | None) -> Harvested:
        *prompt, reply = served.messages
        if served.is_private and not self.with_private:
            yield "private", None
            return
        source = served.source if served.source and served.source.text else None
        if served.by_expert and not (source or correction):
            audience = served.caller if served.is_private else EVERYONE
            source = self._entry(served.task, reply["content"], audience)
        rests_on = [source, served.place(source)] if source else []
        if correction and served.source and _is_own(served):
            rests_on = [replace(served.place(served.source), text=correction, id=None)]
        elif correction and source and folded(correction) != folded(source.text):
            # It is a shared entry, on which the expert has the last word.
            correction, rests_on = self.answers.get(served.place(source).subject, source.text), []
            if correction == source.text:
                yield "disputed", None
                return
        if any(map(self._is_outdated, rests_on)):
            yield "outdated", None
            return
        reply = assistant_message(correction) if correction else reply
        own = 1 if correction else served.own_replies
        is_answer = (
            reply["content"] not in ("", CANNOT_ANSWER, CANNOT_ACT) and "tool_calls" not in reply
        )
        if served.task and is_answer:
            yield "tasks", self._task(served.task, name, reply["content"])
        if correction:
            prompt = _recalling(correction, source, served)
        # Imitating the expert's answer would teach the agent to guess where it should ask.
        if prompt and own and not served.by_expert and (reply["content"] or "tool_calls" in reply):
            messages = [*prompt, reply]
            # Only the last replies were approved. Those before them are context.
            for message in [m for m in messages if m["role"] == "assistant"][:-own]:
                message["weight"] = 0
            yield "demonstrations", {"messages": messages, "tools": served.tools}

    def _late_answers(self) -> Harvested:
        unlearned = {number for number, _, _ in self.journal.unlearned()}
        for number, asking, advice in self.journal.answered():
            audience = EVERYONE if advice.share else asking.caller
            entry = self._entry(asking.task, advice.answer, audience)
            key = digest(None if asking.follows_turns else asking.task, advice.answer)
            if asking.disputed or key in self.replied or asking.is_approved_call(advice):
                continue
            if not (advice.share or self.with_private):
                yield "private", None
            elif asking.follows_turns:
                yield "follow-ups", None
            elif number not in unlearned and self._is_outdated(entry):
                yield "outdated", None
            else:
                yield "late", self._task(asking.task, f"question-{number}", advice.answer)

    def _entry(self, task: dict[str, Any], text: str, audience: str) -> Entry:
        names = ("question_field", "stream_field", "memory_scope")
        question, stream, scope = (str(task.get(self.settings.get(name), "")) for name in names)
        return Entry("answer", question, text, stream, scope, audience=audience)

    def _is_outdated(self, entry: Entry) -> bool:
        """An answer may have merged with one to a question in other words, which is no loss."""
        if not self.has_memory or entry.audience == NOBODY:
            return False
        if entry.id or entry.subject in self.answers:
            return folded(self.answers.get(entry.subject, "")) != folded(entry.text)
        return (folded(entry.text), entry.subject[1:]) not in self.texts

    def _task(self, task: dict[str, Any], name: str, answer: str) -> dict[str, Any]:
        fields = filter(None, map(self.settings.get, _LABELS))
        lacking = {field: "served" for field in fields if task.get(field) is None}
        return task | lacking | {"id": name, "answer": answer}


def _is_own(served: Served) -> bool:
    """Whether a correction of it goes into its caller's private memory."""
    return bool(served.source and is_known(served.source.audience))


def _recalling(correction: str, source: Entry | None, served: Served) -> list[Message]:
    """The prompt as the corrected memory would give it, or nothing if that is not known."""
    if served.recalled is None:
        return []
    prompt = served.messages[:-1]
    if not source:
        return prompt
    for entry, similarity in served.recalled:
        if entry.subject == source.subject or folded(source.text) in folded(entry.text):
            alike = similarity if (place := served.place(entry)) == entry else 1.0
            for message, quotes in product(prompt, (False, True)):
                mended = f"\n{recalled_line(replace(place, text=correction), alike, quotes)}"
                line = f"\n{recalled_line(entry, similarity, quotes)}"
                message["content"] = message["content"].replace(line, mended * (entry == source))
    return prompt
