import pytest
from scripted import CHAT, CutOff, episode

from apprentice import Ending, Env, Tool, ToolEnv, Transition
from apprentice.agents.context import SUMMARY_REQUEST


def echo(word: str) -> str:
    return word.upper()


def call(word):
    return f'<call>echo {{"word": "{word}"}}'


def prompts(replies, **settings):
    played = episode(replies, env=lambda _: ToolEnv("Task.", [echo], outcome=len), **settings)
    return played, [CHAT.template.decode(step.prompt_ids) for step in played.steps]


def visible(prompt):
    return [word for word in ("Task.", "ONE", "TWO", "SIX", "noted") if word in prompt]


def test_a_window_keeps_the_task_and_the_last_turns():
    _, shown = prompts(
        [*map(call, ("one", "two", "six")), "done"], context="window", context_turns=2
    )
    assert list(map(visible, shown[2:])) == [["Task.", "ONE", "TWO"], ["Task.", "TWO", "SIX"]]


def test_a_summary_is_a_recorded_step_that_replaces_old_turns_and_uses_up_none():
    replies = [*map(call, ("one", "two", "six")), "noted", "done"]
    played, shown = prompts(replies, context="summarize", context_turns=2, max_turns=4)
    assert (played.ending, played.outcome, played.steps[3].text) == (Ending.FINISHED, 4, "noted")
    assert SUMMARY_REQUEST in shown[3]
    assert list(map(visible, shown[3:])) == [
        ["Task.", "ONE", "TWO", "SIX"],
        ["Task.", "SIX", "noted"],
    ]


def test_no_summary_is_written_when_no_turn_is_left():
    played, _ = prompts([call("one")], context="summarize", context_turns=1, max_turns=2)
    assert (len(played.steps), played.ending) == (2, Ending.OUT_OF_TURNS)


def test_shortening_a_result_keeps_the_request_for_a_summary():
    def env(task):
        return ToolEnv("Task.", [Tool(lambda word: word * 900, name="echo")], outcome=len)

    replies = [call("one"), call("two"), "noted", "done"]
    played = episode(replies, env=env, context="summarize", context_turns=1, room=900)
    assert f"characters]\n\n{SUMMARY_REQUEST}" in CHAT.template.decode(played.steps[2].prompt_ids)


@pytest.mark.parametrize("unusable", ["", " \n", "I will look.\n" + call("x"), CutOff("So f")])
def test_an_unusable_summary_leaves_the_notes_and_turns_as_they_were(unusable):
    replies = [call("one"), call("two"), "noted", call("six"), unusable, "done"]
    played, shown = prompts(replies, context="summarize", context_turns=1)
    assert SUMMARY_REQUEST in shown[4] and played.outcome == 4
    assert visible(shown[5]) == ["Task.", "TWO", "SIX", "noted"]


class Pages(Env):
    """Six long observations, which cannot be shortened unless they are tool results."""

    def __init__(self, role):
        self.role, self.messages = role, [{"role": "user", "content": "Task."}]

    def reset(self):
        return self.messages

    def step(self, reply):
        page = f"page {len(self.messages) // 2} " + "x" * 300
        self.messages = [*self.messages, reply.message, {"role": self.role, "content": page}]
        return Transition(self.messages, terminated=len(self.messages) > 13, outcome=1)


@pytest.mark.parametrize("role", ["human", "tool"])
@pytest.mark.parametrize("room", [600, 730, 800, 1100])
def test_a_context_that_fills_early_is_summarized_with_every_turn_read_whole(role, room):
    played = episode(
        ["noted"], env=lambda _: Pages(role), context="summarize", context_turns=20, room=room
    )
    shown = [CHAT.template.decode(step.prompt_ids) for step in played.steps]
    summarized = "".join(prompt for prompt in shown if SUMMARY_REQUEST in prompt)
    assert played.ending is Ending.FINISHED and "shortened" not in "".join(shown)
    assert all(f"page {number} " in summarized + shown[-1] for number in range(6))


def test_running_out_is_charged_to_the_last_turn_and_not_to_a_summary_after_it():
    class Endless(Env):
        messages = ({"role": "user", "content": "Go."},)

        def reset(self):
            return list(self.messages)

        def step(self, reply):
            last = "x" * 5000 if len(self.messages) > 1 else "On."
            self.messages += (reply.message, {"role": "user", "content": last})
            return Transition(list(self.messages))

        def limit_rewards(self, ending):
            return {"limit": -1}

    played = episode(["a"], env=lambda _: Endless(), context="summarize", context_turns=1)
    assert played.ending == Ending.OUT_OF_CONTEXT
    assert [step.rewards for step in played.steps] == [{}, {"limit": -1}, {}]
