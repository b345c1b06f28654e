"""A trained run at work: the bare model, and the whole agent. It runs on the agents' loop."""

import asyncio
import logging
import random
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from apprentice.advice.audiences import EVERYONE, UNREVIEWED, caller_named, is_known
from apprentice.advice.briefing import NAME
from apprentice.advice.demonstrating import asking
from apprentice.advice.experts import Advice, Expert, chosen_expert
from apprentice.advice.memory import Entry, Memory
from apprentice.agents.ability import brief, with_briefing
from apprentice.agents.calling import call
from apprentice.agents.policy import Policy, Speaker, Turn
from apprentice.chat.messages import assistant_message
from apprentice.core.text import folded
from apprentice.episode import Ending, Episode, Message, Step
from apprentice.errors import StopRun, UserError
from apprentice.recipe import Recipe
from apprentice.rollouts.player import Player
from apprentice.runs.run import Run
from apprentice.server.neutral import Answer, Listener, ModelRequest, answer_with
from apprentice.server.web import ApiError
from apprentice.serving.answers import CANNOT_ANSWER, fewest_attempts
from apprentice.serving.deployed import Deployed
from apprentice.serving.inbox import Inbox, InboxExpert
from apprentice.serving.journal import Asking, Journal, Served
from apprentice.serving.sampling import speaker_for
from apprentice.serving.served_memory import ServedMemory, Visit
from apprentice.serving.terms import Terms

log = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        run: Run,
        player: Player,
        memory: Memory | None,
        journal: Journal,
        expert: str | Expert | None = None,
        records: bool = True,
        shares_all: bool = False,
    ):
        """Without an `expert`, an agent that asks for advice asks the inbox."""
        self.run, self.player, self.recipe = run, player, player.recipe
        self.memory, self.journal, self.inbox = memory, journal, Inbox(journal)
        self.remembered = ServedMemory(memory, run.served_memory_file, shares_all)
        self.terms = Terms(player)
        calibrated_at = run.info["settings"]["eval_temperature"]
        self._judged_at = calibrated_at if self.recipe.calibrates else None
        self.names = [run.path.name, f"{run.path.name}-agent"]
        self._expert, self._records = expert, records
        seen = run.evaluation("before") if run.evaluation_file("before").exists() else []
        self._fewest_attempts = fewest_attempts(seen)

    async def answer(self, asked: ModelRequest, hear: Listener, caller: str = "") -> Answer:
        if asked.model not in self.names:
            message = f"There is no model {asked.model!r}. Choose {' or '.join(self.names)}."
            raise ApiError(404, message, "model_not_found", "model")
        is_agent, caller = asked.model == self.names[1], caller or caller_named(asked.user)
        others = ("tools", "stop") if is_agent else ("task",)
        for name in (*asked.penalties, *(name for name in others if getattr(asked, name))):
            raise ApiError(400, f"{name} is not supported by {asked.model}.", param=name)
        work = self._as_agent(asked, caller) if is_agent else self._as_model(asked, hear)
        answer, served = await work
        if self._records:
            served = replace(served, caller=caller)
            await asyncio.to_thread(self.journal.record, asked.reply_id, served)
        return answer

    async def feedback(
        self, reply_id: str, score: float | None, correction: str | None, user: str | None
    ) -> None:
        served = self.journal.reply(reply_id)
        if not served or (user and caller_named(user) != served.caller):
            raise ApiError(404, f"No reply with the id {reply_id!r} is on record.", param="id")
        self.journal.rate(reply_id, score, correction)
        if served.task and "answer" not in served.task:  # the bare model had no use for one
            task = await self._task(next(iter(served.task.values())), {})
            self.journal.record(reply_id, replace(served, task=task))
        if not (correction and served.source and self.memory):
            return
        entry = served.place(served.source)
        if entry.audience == served.caller and is_known(served.caller):
            await self.remembered.correct(entry, correction, served.caller)
        elif entry.audience == EVERYONE and folded(correction) != folded(entry.text):
            card = Asking(served.task, served.messages, [], served.caller, served.recalled or [])
            card = replace(card, disputed=served.source, proposed=correction, place=entry)
            self.journal.dispute(reply_id, card)

    async def advise(self, number: int, answer: str, explanation: str, share: bool | None) -> None:
        """The expert's word on a shared entry is for all, unless they say that it is not."""
        question = self.inbox.question(number)
        share = bool(question.disputed) if share is None else share
        advice = Advice(answer, explanation.strip(), share or self.remembered.shares_all)
        self.inbox.answer(number, advice)
        if question.disputed:
            await self._learn(question, advice)

    async def learn_from_late_answers(self) -> None:
        """For ever: take in the advice whose callers had gone when it came."""
        while True:
            self.inbox.changed.clear()
            for number, question, advice in self.journal.unlearned():
                if self.inbox.held[number]:
                    continue
                try:
                    await self._learn(question, advice)
                    # With a memory, that alone holds the answer, so that it can be deleted.
                    self.journal.mark(number, delivered=bool(self.memory))
                except Exception as error:
                    log.warning("The answer to question %d is not stored yet. %s", number, error)
            await self.inbox.changed.wait()

    async def _as_model(self, asked: ModelRequest, hear: Listener) -> tuple[Answer, Served]:
        player, episode = self.player, Episode("")
        speaker = speaker_for(player, asked, hear if asked.stream else None)
        room = player.context.for_prompt
        answer = await answer_with(Policy(episode, player.chat, speaker, 1, room), asked)
        for tool_call in answer.message.get("tool_calls", []):  # no two turns may share an id
            tool_call["id"] = f"{random.getrandbits(36):09x}"
        question, *later = episode.messages[:-1]
        task = {} if later else {self.recipe.question_field: question["content"]}
        return answer, Served(task, episode.messages, asked.offered)

    async def _as_agent(self, asked: ModelRequest, caller: str) -> tuple[Answer, Served]:
        *earlier, question = asked.messages
        if question["role"] != "user":
            raise ApiError(400, "The last message must be the user's.", param="messages")
        task = await self._task(question["content"], asked.task)
        agent = Deployed(self.recipe, earlier, self._fewest_attempts)
        speak, learned = speaker_for(self.player, asked, judged_at=self._judged_at), False
        fields = set(asked.task) - {self.recipe.stream_field, self.recipe.memory_scope}
        about = Asking({}, [], agent.tools, caller, follows_turns=bool(earlier))
        about = replace(about, has_own_fields=bool(fields))
        inbox = InboxExpert(self.inbox, about)
        visit = await self._visit(task, self._expert or inbox, caller)
        visit = replace(visit, briefing=self.terms.for_request(visit.briefing))
        about.recalled.extend(visit.briefing.recalled)
        turns: list[tuple[Turn, Step]] = []

        async def speaker(turn: Turn) -> Step:
            if not turn.uses_turn:
                return await speak(turn)
            longest = asked.max_tokens or turn.steering.max_tokens
            step = await speak(replace(turn, steering=replace(turn.steering, max_tokens=longest)))
            turns.append((turn, step))
            return step

        try:
            episode = await self._play(visit, agent.play, speaker)
            if not agent.keeps_asking:
                _check(episode, agent.missing)
            for consultation in episode.consultations:  # a critic may have spoken after it
                consultation.is_final |= consultation.answer == agent.answer
            read = [message for turn, _ in turns for message in turn.messages]
            stored = await self._store(visit, episode, about, read)
            learned = True
        finally:
            inbox.release(learned)
        gives_up = agent.keeps_asking and agent.answer is None
        said = assistant_message(CANNOT_ANSWER if gives_up else agent.answer or "")
        unfinished = agent.answer is None or bool(agent.reply and agent.reply.cut_off)
        prompt_tokens = sum(len(step.prompt_ids) for step in episode.steps)
        completion_tokens = sum(len(step.action_ids) for step in episode.steps)
        answer = Answer(said, unfinished and not gives_up, prompt_tokens, completion_tokens)
        own_turns = (turn for turn, step in turns if not agent.reply or step is agent.reply.step)
        turn = [Turn(0, [], [], []), *own_turns][-1]
        own = 1 if visit.briefing.asked else 1 + _replies_in(turn.messages) - _replies_in(earlier)
        source = stored[-1] if stored else visit.source_of(said["content"]) if self.memory else None
        return answer, Served(
            {} if earlier else task,
            [*turn.messages, said],
            turn.tools,
            own if agent.reply else 0,
            by_expert=any(consultation.is_final for consultation in episode.consultations),
            is_private=visit.is_private,
            recalled=about.recalled,
            source=source,
            advice=[advice.text for advice in visit.advice],
            question=visit.place.question if self.memory else "",
            shares_all=visit.shares_all,
        )

    async def _task(self, question: str, fields: dict[str, Any]) -> dict[str, Any]:
        make = self.recipe.task_from_question
        made = await call(make, question) if make else {}
        return {self.recipe.question_field: question, "answer": "", **made, **fields}

    async def _visit(self, task: dict[str, Any], expert: str | Expert, caller: str) -> Visit:
        chosen = chosen_expert(expert) if self.recipe.expert else None
        return await self.remembered.visit(self.recipe, task, caller, chosen)

    async def _play(self, visit: Visit, agent: Any, speaker: Speaker) -> Episode:
        recipe: Recipe = self.recipe.model_copy(update={"agent": agent, "env": None})
        (task,) = brief((a for a in self.player.abilities if a.name != NAME), [visit.task])
        try:
            advised = with_briefing(task, NAME, visit.briefing)
            return await replace(self.player, recipe=recipe).episode(advised, speaker)
        except StopRun as error:
            raise ApiError(500, str(error)) from error

    async def _store(
        self, visit: Visit, episode: Episode, about: Asking, read: Sequence[Message]
    ) -> list[Entry]:
        has_results = any(message["role"] == "tool" for message in read)
        is_personal = about.follows_turns or about.has_own_fields or has_results
        taught = visit.taught_in(episode, is_personal) if self.memory else []
        return await self.remembered.store(taught, visit.caller, overrules=False)

    async def _learn(self, question: Asking, advice: Advice) -> None:
        """Only the asking is played again, so no tool runs twice."""
        if not self.memory or question.is_approved_call(advice):
            return
        if question.place:
            audience = EVERYONE if advice.share else question.caller
            entry = replace(question.place, audience=audience)
            return await self.remembered.correct(entry, advice.answer, question.caller)
        ask, reflect = asking(self.player.chat), speaker_for(self.player, ModelRequest("", []))

        async def agent(policy: Policy, _: object) -> float:
            await policy.act(deepcopy(question.messages), tools=question.tools)
            return 0.0

        visit = await self._visit(question.task, lambda _: advice, question.caller)
        visit = replace(visit, briefing=replace(visit.briefing, skips_drafts=True))
        if question.caller == UNREVIEWED:  # the expert has yet to look at it
            visit = replace(visit, shares_all=False)
        episode = await self._play(visit, agent, lambda t: (ask if t.uses_turn else reflect)(t))
        if episode.error:
            raise UserError(episode.error)
        await self._store(visit, episode, question, question.messages)


def _replies_in(messages: Sequence[Message]) -> int:
    return sum(message["role"] == "assistant" for message in messages)


def _check(episode: Episode, missing: Sequence[str]) -> None:
    if missing:
        message = (
            f"The agent needs the task's field {missing[0]!r}. Send it in the request's "
            "`task`, or give the recipe a question_field or a task_from_question."
        )
        raise ApiError(400, message, param="task")
    if episode.error:
        cause = episode.error.strip().splitlines()[-1]
        if episode.error_type == "PromptTooLong":
            raise ApiError(400, cause.partition(": ")[2], "context_length_exceeded")
        log.warning("The agent failed:\n%s", episode.error)
        raise ApiError(504 if episode.ending is Ending.TIMEOUT else 500, cause)
