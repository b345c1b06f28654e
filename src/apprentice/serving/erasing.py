"""Removing a text from all that a run folder keeps."""

import json
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import regex
from tokenizers.decoders import DecodeStream

from apprentice.advice.audiences import user_of
from apprentice.advice.memory import Memory
from apprentice.core.files import write_json, write_text
from apprentice.episode import Episode, Step
from apprentice.errors import UserError
from apprentice.runs.episode_files import read_episodes, write_episodes
from apprentice.runs.folder import MEMORY_FILE
from apprentice.runs.run import Run
from apprentice.serving.journal import Journal

MARK = "[erased]"
_SHORTEST, _LONGEST = 3, 10_000
_STRUCTURE = ("role", "type", "kind", "audience", "caller")
"""Keys whose values are our own words, without which a record could not be read."""
_SCRIPTS = "Han Hiragana Katakana Hangul Thai Lao Khmer Myanmar Tibetan".split()
_UNSPACED = "".join(rf"\p{{scx={script}}}" for script in _SCRIPTS)
"""Scripts with no space between words or, in Korean, between a name and its particle."""
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]|[\u0300-\u036f]"
_ESCAPED_LETTER = r"\\u0(?:0[c-f]|[1-9a-d][0-9a-f])[0-9a-f]"
"""As JSON spells those of most alphabets."""
_ESCAPE = r"\\(?:[nrt]|u[0-9a-f]{4})"


def _as_whole_words(text: str) -> tuple[str, str]:
    """The name Eve is not in "seven". Scripts without spaces have no such edges.

    Returns the pattern up to the text's end, and that of the edge after it.
    """
    forms = {text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))}
    forms |= {json.dumps(f, ensure_ascii=a)[1:-1] for f in forms for a in (False, True)}
    spelt = (r"(?:\s|\\[nrt])++".join(map(regex.escape, f.split())) for f in sorted(forms))
    first, last = _kind_of(text[0]), _kind_of(text[-1])
    before = rf"(?<!(?:{first})(?<!{_ESCAPE}))(?<!(?={first}){_ESCAPE})"
    return f"{before}(?:{'|'.join(spelt)})", f"(?!{last})"


def _kind_of(character: str) -> str:
    """A pattern for the characters that would continue its word or number."""
    kinds = (f"{_LETTER}|{_ESCAPED_LETTER}", r"\d")
    return next((kind for kind in kinds if regex.match(kind, character, regex.V1)), "(?!)")


class Erasure:
    """It finds a text in any case and spacing, and as JSON spells it in calls and results."""

    def __init__(self, text: str, dry_run: bool = False):
        if not _SHORTEST <= len(text.strip()) <= _LONGEST:
            raise UserError(f"Give a text of {_SHORTEST} to {_LONGEST} characters.")
        (start, edge), flags = _as_whole_words(text.strip()), regex.IGNORECASE | regex.V1
        self._pattern, self._start = regex.compile(start + edge, flags), regex.compile(start, flags)
        self._dry_run = dry_run

    def of_run(self, run: Run, tokenizer: Any) -> Counter[str]:
        """How many entries, records of the journal and episodes held the text."""
        counts: Counter[str] = Counter()
        # The served memory first, since one of format 1 is read beside the checkpoints.
        for file in sorted(run.path.rglob(MEMORY_FILE), key=lambda f: f != run.served_memory_file):
            with suppress(UserError):  # a damaged one is among the files that are `left_in`
                counts["entries"] += self._of_memory(file)
        if run.journal_file.exists():
            with closing(Journal(run.journal_file)) as journal:
                counts["records"] = journal.erase(self._holds, self._dry_run)
        for folder in (run.episodes_file(0).parent, run.evaluation_file("any").parent):
            for file in sorted(folder.glob("*.jsonl")):
                episodes = list(read_episodes(file))
                found = sum(self._of_episode(episode, tokenizer) for episode in episodes)
                counts["episodes"] += found
                if found and not self._dry_run:
                    write_episodes(file, episodes)
        # Findings quote replies. Their figures stay, even one that equals the text.
        rows, summary = (self._without(v, numbers=False) for v in (run.metrics, run.summary))
        if rows != run.metrics and not self._dry_run:
            write_text(run.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))
        if summary != run.summary and not self._dry_run:
            write_json(run.summary_file, summary)
        return counts

    def left_in(self, run: Run) -> Iterator[Path]:
        """Files that still spell it, as in a setting, a task's id or a copy that a crash left."""
        for file in sorted(run.path.rglob("*")):
            if file.is_file() and file.suffix not in (".safetensors", ".png"):
                with file.open(encoding="utf-8", errors="replace") as lines:
                    if any(map(self._pattern.search, lines)):
                        yield file

    def _of_memory(self, file: Path) -> int:
        memory = Memory.open(file)
        texts = ((e, [e.question, e.text, e.scope, user_of(e.audience)]) for e in memory.entries())
        found = [entry for entry, own in texts if self._holds(own)]
        if found and not self._dry_run:
            memory.forget([*found, *(e for entry in found for e in memory.lessons_from(entry))])
            memory.save(file)
        return len(found)

    def _of_episode(self, episode: Episode, tokenizer: Any) -> bool:
        places: list[tuple[object, str]] = [(episode, "messages"), (episode, "error")]
        places += [(step, name) for step in episode.steps for name in ("text", "message")]
        places += [(c, name) for c in episode.consultations for name in ("answer", "lesson")]
        changes = [(owner, name, self._without(getattr(owner, name))) for owner, name in places]
        for step in self._suspects(episode.steps, tokenizer):
            ids, length = step.prompt_ids + step.action_ids, len(step.prompt_ids)
            ids = self._blanked(ids, tokenizer)
            changes += [(step, "prompt_ids", ids[:length]), (step, "action_ids", ids[length:])]
        changes += [(episode, "next_prompt_ids", self._blanked(episode.next_prompt_ids, tokenizer))]
        changed = [(owner, key, new) for owner, key, new in changes if new != getattr(owner, key)]
        for change in changed:
            setattr(*change)
        return bool(changed)

    def _suspects(self, steps: list[Step], tokenizer: Any) -> Iterator[Step]:
        """Most steps are the start of a later one, so reading that can clear them all."""
        cleared: list[int] = []
        for step in reversed(steps):
            if (ids := step.prompt_ids + step.action_ids) == cleared[: len(ids)]:
                continue
            # Without the edge, since an earlier step may end where this one goes on with the word.
            if self._start.search(
                tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
            ):
                yield step
            else:
                cleared = ids

    def _blanked(self, ids: list[int], tokenizer: Any) -> list[int]:
        """As many ids as before, since log-probs and advantages stand beside them."""
        backend = tokenizer.backend_tokenizer
        if not self._pattern.search(backend.decode(ids, skip_special_tokens=False)):
            return ids
        stream, ids = DecodeStream(skip_special_tokens=False), list(ids)
        pieces = [stream.step(backend, token) or "" for token in ids]
        ends = list(accumulate(map(len, pieces)))
        blank = tokenizer.encode("*", add_special_tokens=False)[-1]
        for match in self._pattern.finditer("".join(pieces)):
            first, last = bisect_right(ends, match.start()), bisect_right(ends, match.end() - 1)
            while first and not pieces[first - 1]:  # the first bytes of a character
                first -= 1
            ids[first : last + 1] = [blank] * (last + 1 - first)
        return ids

    def _holds(self, value: Any) -> bool:
        return bool(self._without(value) != value)

    def _without(self, value: Any, numbers: bool = True) -> Any:
        if isinstance(value, dict):
            return {
                k: v if k in _STRUCTURE else self._without(v, numbers) for k, v in value.items()
            }
        if isinstance(value, list):
            return [self._without(item, numbers) for item in value]
        if numbers and type(value) is int and self._pattern.search(str(value)):
            return MARK  # a call's argument, such as a phone number
        return self._pattern.sub(MARK, value) if isinstance(value, str) else value
