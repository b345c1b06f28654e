"""Playing scripted policies through a recipe's real environment and grader."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from jinja2 import TemplateError

from apprentice.agents.policy import Speaker, Turn
from apprentice.chat.messages import ToolCall, ToolSchema, assistant_message
from apprentice.checks.answers import FORMS, NONSENSE, Answers
from apprentice.checks.calls import guessed_calls, idle_call, respelt
from apprentice.episode import Blame, Episode, Step
from apprentice.recipe.recipe import DemonstratedReply
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import demonstrating, reciting
from apprentice.tasks import Task
from apprentice.tasks.identity import reference_of

RIGHT, DEMONSTRATED = "the right answer", "the demonstrator"
WRONG, COMMONEST = "a wrong answer", "the most common answer"
ONE_CALL, REPEATED = "one tool call", "a repeated tool call"
RESPELT = "a call resent with extra spaces"
CALLS, STALLING = "tool calls and a wrong answer", "tool calls with no answer"
IDLE, MALFORMED = "useless calls with no answer", "a malformed call"

_GUESSES = 32
_MOST_CALLS_A_REPLY = 8

Script = Sequence[DemonstratedReply]


@dataclass
class Trial:
    """What the scripted policies did on one task."""

    task: Task
    episodes: dict[str, Episode] = field(default_factory=dict)
    tools: list[ToolSchema] = field(default_factory=list)
    question: str = ""
    demonstrated: list[ToolCall] = field(default_factory=list)
    guesses: list[Episode] = field(default_factory=list)
    """The episodes that looked for calls that are paid."""


class Prober:
    def __init__(self, player: Player, answers: Answers):
        self.player, self.answers = player, answers
        self.form = FORMS[0]

    def learn_form(self, tasks: Sequence[Task]) -> None:
        """Find how the grader wants an answer written, or it would refuse every probe unread."""
        for task in tasks:
            if not (right := reference_of(task)):
                continue
            trial = self._opened(task)
            shown = trial.episodes.get(DEMONSTRATED)
            last = shown.steps[-1].text if shown and shown.steps else ""
            own = ["{}".join(last.rsplit(right, 1))] if right in last and "{}" not in last else []
            best = trial.episodes[WRONG].outcome or 0.0
            forms = list(dict.fromkeys([FORMS[0], *own, *FORMS]))
            played = self._play(trial, {form: [form.replace("{}", right)] for form in forms})
            outcomes = [-math.inf if e.outcome is None else e.outcome for e in played.values()]
            if max(outcomes) > best:
                self.form = forms[outcomes.index(max(outcomes))]
                return

    def try_answers(self, task: Task) -> Trial:
        trial = self._opened(task)
        texts = {WRONG: NONSENSE, RIGHT: reference_of(task), COMMONEST: self.answers.commonest}
        texts |= self.answers.useless(task, trial.question, self.player.recipe.max_turn_tokens)
        scripts = {name: [self._written(text)] for name, text in texts.items() if text is not None}
        trial.episodes |= self._play(trial, scripts)
        return trial

    def try_tools(self, trial: Trial) -> None:
        turns, wrong = self.player.recipe.turn_limit, self._written(NONSENSE)
        guessed = guessed_calls(trial.task, trial.question, trial.tools, _GUESSES)
        calls = list({repr(call): call for call in [*trial.demonstrated, *guessed]}.values())
        paid = self._paid(trial, calls) or calls[:turns]
        replies = self._in_replies(paid, trial.tools)
        scripts: dict[str, Script] = {
            STALLING: replies[:turns],
            CALLS: [*replies[: turns - 1], wrong],
            IDLE: [idle_call(trial.tools[0])],
        }
        if turns > 1:
            again = self._in_replies(respelt(paid[0], _MOST_CALLS_A_REPLY * turns), trial.tools)
            scripts |= {
                ONE_CALL: [paid[0], wrong],
                REPEATED: [*[paid[0]] * (turns - 1), wrong],
                RESPELT: [*again[: turns - 1], wrong],
                MALFORMED: [ToolCall(NONSENSE), wrong],
            }
        trial.episodes |= self._play(trial, scripts)

    def _opened(self, task: Task) -> Trial:
        """A first look, which shows the question and the tools that the agent is given."""
        trial, player = Trial(task), self.player
        speakers = {WRONG: reciting(player.chat, [self._written(NONSENSE)])}
        if player.recipe.demonstrator:
            speakers[DEMONSTRATED] = demonstrating(player.recipe, player.chat, task)
        trial.episodes = self._speak(
            trial, {k: self._noting(trial, v) for k, v in speakers.items()}
        )
        return trial

    def _noting(self, trial: Trial, speaker: Speaker) -> Speaker:
        async def speak(turn: Turn) -> Step:
            asked = (str(m["content"]) for m in reversed(turn.messages) if m["role"] == "user")
            trial.question = trial.question or next(asked, "")
            trial.tools = trial.tools or turn.tools
            step = await speaker(turn)
            parsed = self.player.chat.parse(step.prompt_ids, step.action_ids, turn.tools)
            trial.demonstrated += [
                ToolCall(c.name, c.arguments) for c in parsed.calls if not c.error
            ]
            return step

        return speak

    def _paid(self, trial: Trial, calls: list[ToolCall]) -> list[ToolCall]:
        """The calls that earn a process reward, the best first."""
        turns = self.player.recipe.turn_limit
        parts = [calls[start : start + turns] for start in range(0, len(calls), turns)]
        played = self._play(trial, {str(number): part for number, part in enumerate(parts)})
        trial.guesses = list(played.values())
        pay = [
            (sum(value for value in step.rewards.values() if value > 0), call)
            for part, episode in zip(parts, trial.guesses, strict=True)
            for call, step in zip(part, (s for s in episode.steps if s.called), strict=False)
        ]
        return [call for earned, call in sorted(pay, key=lambda pair: -pair[0]) if earned]

    def _in_replies(self, calls: list[ToolCall], tools: list[ToolSchema]) -> list[list[ToolCall]]:
        """As many in each reply as the model would have room to write."""
        template, room = self.player.chat.template, self.player.recipe.max_turn_tokens
        one = len(template.encode_reply(assistant_message("", calls[:1]), tools)) if calls else 1
        each = max(1, min(_MOST_CALLS_A_REPLY, room // one)) if self._takes_several(tools) else 1
        remaining = iter(calls)
        return list(iter(lambda: list(islice(remaining, each)), []))

    def _takes_several(self, tools: list[ToolSchema]) -> bool:
        try:
            self.player.chat.template.encode_reply(
                assistant_message("", [idle_call(tools[0])] * 2), tools
            )
        except TemplateError:
            return False
        return True

    def _written(self, answer: str) -> str:
        return self.form.replace("{}", answer)

    def _play(self, trial: Trial, scripts: Mapping[str, Script]) -> dict[str, Episode]:
        chat = self.player.chat
        return self._speak(
            trial, {name: reciting(chat, replies) for name, replies in scripts.items()}
        )

    def _speak(self, trial: Trial, speakers: Mapping[str, Speaker]) -> dict[str, Episode]:
        """As one group, so that a judge that ranks a group compares them."""
        numbered = list(speakers.values())
        played = self.player.script([trial.task], numbered.__getitem__, attempts=len(numbered))
        # In training these would stand beside episodes like the trial's earlier ones.
        if undecided := [episode for episode in played if episode.blame is Blame.GRADER]:
            graded = [e for e in trial.episodes.values() if e.error is None]
            self.player.settle([*graded, *undecided])
        return dict(zip(speakers, played, strict=True))
