"""A trained run at work: the bare model, and the whole agent. It runs on the agents' loop."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from apprentice.advice.advisor import Advisor
from apprentice.advice.experts import Advice, Expert
from apprentice.advice.memory import Memory
from apprentice.agents.calling import call
from apprentice.agents.policy import Policy, Speaker, Turn
from apprentice.chat.messages import assistant_message
from apprentice.episode import Ending, Episode, Step
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.runs.run import Run
from apprentice.seeds import seed_for
from apprentice.server.completions import Listener
from apprentice.server.deployed import Deployed
from apprentice.server.inbox import Inbox, InboxExpert
from apprentice.server.journal import Asking, Journal, Served
from apprentice.server.protocol import Answer, ChatRequest, answer_with
from apprentice.server.web import ApiError
from apprentice.tasks import Task
from apprentice.training.episodes import run_episode
from apprentice.training.rollouts import Rollouts
from apprentice.training.scripts import asking

log = logging.getLogger(__name__)

_COLDEST = 1e-3
"""Below this temperature the likeliest token is taken, since dividing by it would overflow."""


class Service:
    def __init__(
        self,
        run: Run,
        rollouts: Rollouts,
        memory: Memory | None,
        journal: Journal,
        expert: str | Expert | None = None,
        records: bool = True,
    ):
        """Without an `expert`, an agent that asks for advice asks the inbox."""
        self.run, self.rollouts, self.recipe = run, rollouts, rollouts.recipe
        self.memory, self.journal, self.inbox = memory, journal, Inbox(journal)
        self.names = [run.path.name, f"{run.path.name}-agent"]
        self._expert, self._records = expert, records
        self._memory_in_use = asyncio.Lock()

    async def answer(self, asked: ChatRequest, reply_id: str, hear: Listener) -> Answer:
        if asked.model not in self.names:
            message = f"There is no model {asked.model!r}. Choose {' or '.join(self.names)}."
            raise ApiError(404, message, "model_not_found", "model")
        is_agent = asked.model == self.names[1]
        others = ("tools", "stop") if is_agent else ("task",)
        for name in (*asked.penalties(), *(name for name in others if getattr(asked, name))):
            raise ApiError(400, f"{name} is not supported by {asked.model}.", param=name)
        answer, served = await (self._as_agent(asked) if is_agent else self._as_model(asked, hear))
        if self._records:
            await asyncio.to_thread(self.journal.record, reply_id, served)
        return answer

    async def learn_from_late_answers(self) -> None:
        """For ever: take in the advice whose callers had gone when it came."""
        while True:
            self.inbox.changed.clear()
            for number, question, advice in self.journal.unlearned():
                if not self.inbox.held[number]:
                    try:
                        await self._learn(question, advice)
                        # With a memory, that alone holds the answer, so that it can be deleted.
                        self.journal.mark(number, delivered=bool(self.memory))
                    except Exception as error:
                        log.warning(
                            "The answer to question %d is not stored yet. %s", number, error
                        )
            await self.inbox.changed.wait()

    async def _as_model(self, asked: ChatRequest, hear: Listener) -> tuple[Answer, Served]:
        rollouts, episode = self.rollouts, Episode("")
        speaker = self._speaker(asked, hear if asked.stream else None)
        room = rollouts.max_prompt_tokens
        answer = await answer_with(Policy(episode, rollouts.chat, speaker, 1, room), asked)
        for tool_call in answer.message.get("tool_calls", []):  # no two turns may share an id
            tool_call["id"] = f"{random.getrandbits(36):09x}"
        question, *later = episode.messages[:-1]
        task = {} if later else {self.recipe.question_field: question["content"]}
        return answer, Served(task, episode.messages, asked.offered())

    async def _as_agent(self, asked: ChatRequest) -> tuple[Answer, Served]:
        *earlier, question = asked.conversation()
        if question["role"] != "user":
            raise ApiError(400, "The last message must be the user's.", param="messages")
        task = await self._task(question["content"], asked.task or {})
        agent, inbox, learned = Deployed(self.recipe, earlier), InboxExpert(self.inbox), False
        inbox.tools, turns, speak = agent.tools, [], self._speaker(asked)

        async def speaker(turn: Turn) -> Step:
            turns.append(turn)
            longest = asked.steering().max_tokens or turn.steering.max_tokens
            steering = (
                replace(turn.steering, max_tokens=longest) if turn.uses_turn else turn.steering
            )
            return await speak(replace(turn, steering=steering))

        try:
            episode = await self._play(task, agent.play, self._expert or inbox, speaker)
            learned = episode.error is None
        finally:
            inbox.release(learned)
        self._check(episode, agent.missing)
        reply = agent.last_reply
        gave_up = agent.has_run_out or not reply or bool(reply.calls)
        said = assistant_message(reply.text.strip() if reply and not gave_up else "")
        answer = Answer(
            said,
            gave_up or episode.ending is Ending.CUT_OFF,
            sum(len(step.prompt_ids) for step in episode.steps),
            sum(len(step.action_ids) for step in episode.steps),
        )
        last = next((turn for turn in reversed(turns) if turn.uses_turn), Turn(0, [], [], []))
        by_expert = any(consultation.is_final for consultation in episode.consultations)
        own = sum(m["role"] == "assistant" for m in last.messages)
        own -= sum(m["role"] == "assistant" for m in earlier)
        own = 1 if episode.consultations else own + 1
        return answer, Served(
            {} if earlier else task, [*last.messages, said], last.tools, own, by_expert
        )

    async def _task(self, question: str, fields: dict[str, Any]) -> dict[str, Any]:
        make = self.recipe.task_from_question
        made = await call(make, question) if make else {}
        return {self.recipe.question_field: question, "answer": "", **made, **fields}

    async def _play(
        self, data: dict[str, Any], agent: Any, expert: str | Expert, speaker: Speaker
    ) -> Episode:
        """Recall, play, and store what the expert said."""
        changes = {"agent": agent, "env": None, "expert": self.recipe.expert and expert}
        recipe: Recipe = self.recipe.model_copy(update=changes)
        advisor = Advisor(recipe, [task := Task("served", data)], self.memory, ordered=False)
        (briefed,) = await self._with_memory(advisor.brief, [task])
        rollouts = self.rollouts
        episode = await run_episode(
            recipe, rollouts.chat, rollouts.max_prompt_tokens, briefed, speaker
        )
        if episode.consultations and episode.error is None:
            episode.outcome = 0.0
            await self._with_memory(self._store, advisor, episode)
        return episode

    async def _with_memory(self, function: Any, *arguments: Any) -> Any:
        """One user at a time. A caller that leaves does not free it while its thread still runs."""

        async def use() -> Any:
            async with self._memory_in_use:
                return await asyncio.to_thread(function, *arguments)

        return await asyncio.shield(use()) if self.memory else function(*arguments)

    def _store(self, advisor: Advisor, episode: Episode) -> None:
        if self.memory:
            advisor.remember([episode])
            self.memory.save(self.run.served_memory_file)

    async def _learn(self, question: Asking, advice: Advice) -> None:
        """Only the asking is played again, so no tool runs twice."""
        ask, reflect = asking(self.rollouts.chat), self._speaker(None)

        async def agent(policy: Policy, _: object) -> float:
            await policy.act(deepcopy(question.messages), tools=question.tools)
            return 0.0

        episode = await self._play(
            question.task, agent, lambda _: advice, lambda t: (ask if t.uses_turn else reflect)(t)
        )
        if episode.error:
            raise UserError(episode.error)

    def _speaker(self, asked: ChatRequest | None, hear: Listener | None = None) -> Speaker:
        given = (
            asked.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True)
            if asked
            else {}
        )
        temperature = given.get("temperature", self.recipe.eval_temperature)
        seed, heard = given.get("seed", random.getrandbits(63)), 0

        async def speak(turn: Turn) -> Step:
            def on_token(ids: list[int]) -> None:
                nonlocal heard
                if hear:
                    text = turn.steering.settled_text(
                        self.rollouts.chat, turn.prompt_ids, ids, turn.tools
                    )
                    if len(text) > heard:
                        hear(text[heard:])
                        heard = len(text)

            return await self.rollouts.sample(
                turn,
                temperature if temperature >= _COLDEST else 0.0,
                seed_for(seed, turn.index),
                longest=turn.steering.max_tokens,
                top_p=given.get("top_p", 1.0),
                on_token=on_token,
            )

        return speak

    def _check(self, episode: Episode, missing: Sequence[str]) -> None:
        if missing:
            message = (
                f"The agent needs the task's field {missing[0]!r}. Send it in the request's "
                "`task`, or give the recipe a task_from_question."
            )
            raise ApiError(400, message, param="task")
        if episode.error:
            cause = episode.error.strip().splitlines()[-1]
            if "PromptTooLong" in cause:
                raise ApiError(400, cause.partition(": ")[2], "context_length_exceeded")
            log.warning("The agent failed:\n%s", episode.error)
            raise ApiError(504 if episode.ending is Ending.TIMEOUT else 500, cause)
