import asyncio
import sqlite3
import threading
from datetime import date
from typing import Literal

import pytest
from scripted import CHAT, CutOff, episode, results

from apprentice import Ending, InfrastructureError, Score, Tool, ToolEnv, UserError

CALL = '<call>lookup {"name": "Anna"}'


def lookup(name: str, loud: bool = False) -> str:
    """Read a record."""
    return f"{name} lives in Paris"


def play(replies, tool=lookup, settings=None, **options):
    options.setdefault("outcome", lambda answer: answer == "Paris")
    tools = [Tool(tool, name="lookup")]
    return episode(replies, env=lambda _: ToolEnv("Where?", tools, **options), **(settings or {}))


def test_a_process_reward_lands_on_its_step_and_adds_to_the_outcome():
    played = play([CALL, " Paris\n"], process=lambda call, result: 0.2 * ("Paris" in result))
    assert [step.rewards for step in played.steps] == [{"process": 0.2}, {}]
    assert (played.outcome, played.reward, played.ending) == (1, 1.2, Ending.FINISHED)


def test_a_repeated_call_earns_once_and_pays_every_time():
    reworded = '<call>lookup {"loud":false,"name":"Anna"}'
    played = play([CALL, reworded, "Paris"], process=lambda *_: {"found": 0.2, "fee": -0.05})
    assert [step.rewards for step in played.steps[:2]] == [
        {"found": 0.2, "fee": -0.05},
        {"found": 0.0, "fee": -0.05},
    ]


def test_malformed_calls_get_one_error_each_in_order_and_run_no_tool():
    ran = []
    calls = ['lookup {"name": "An', 'lookup ["Anna"]', "lookup", "other {}", 'lookup {"name": 1}']

    def tool(name: str):
        ran.append(name)

    played = play(["\n".join(f"<call>{call}" for call in calls), "Paris"], tool)
    causes = ["not valid JSON", "JSON object", "JSON object", "no tool 'other'", "valid string"]
    for cause, result in zip(causes, results(played), strict=True):
        assert cause in result
    assert not ran
    assert played.reward == pytest.approx(0.5)


def test_running_out_of_turns_costs_more_than_a_wrong_answer():
    played = play([CALL], settings={"max_turns": 3})
    assert (len(played.steps), played.ending) == (3, Ending.OUT_OF_TURNS)
    assert (played.outcome, played.steps[-1].rewards) == (0, {"out_of_turns": -0.5})


def test_a_cut_off_answer_is_graded_recorded_and_charged():
    played = play([CutOff("Paris")])
    assert (played.ending, played.outcome, played.reward) == (Ending.CUT_OFF, 1, 0.9)


def test_the_end_of_turn_after_a_cut_off_is_context_and_not_action():
    first, second = play([CutOff(CALL), "Paris"]).steps
    end = CHAT.template.tokenizer.eos_token_id
    assert end not in first.action_ids
    assert second.prompt_ids[len(first.prompt_ids + first.action_ids)] == end


@pytest.mark.parametrize(
    ("tool", "seen"),
    [
        (lambda name: 1 / 0, "Error: ZeroDivisionError: division by zero"),
        (lambda name: exit(3), "Error: RuntimeError: raised SystemExit(3)"),
        (lambda name: next(iter([])), "Error: RuntimeError: raised StopIteration()"),
        (lambda name: None, "null"),
        (lambda name: b"caf\xc3\xa9\xff", "café\ufffd"),
        (lambda name: {"city": "Zürich"}, '{"city": "Zürich"}'),
        (lambda name: asyncio.sleep(0, "late"), "late"),
    ],
)
def test_whatever_a_tool_does_becomes_an_observation(tool, seen):
    played = play([CALL, "Paris"], tool)
    assert (results(played), played.outcome) == ([seen], 1)


@pytest.mark.parametrize("shown", [8000, 10**9])
def test_a_result_of_100_mb_is_shortened_and_says_how_long_it_was(shown):
    played = play([CALL, "Paris"], lambda name: "x" * 10**8, max_result_chars=shown)
    (result,) = results(played)
    assert played.outcome == 1 and len(result) < 4000
    assert result.endswith("[shortened from 100000000 characters]")


def test_calls_past_the_limit_of_a_reply_are_refused_and_not_run():
    ran = []
    played = play(["\n".join([CALL] * 5), "Paris"], lambda name: ran.append(name), max_calls=3)
    assert len(ran) == 3
    assert results(played)[3:] == ["Error: a reply may make 3 calls at most"] * 2


def test_a_spinning_tool_times_out_and_is_stopped():
    stopped = threading.Event()

    def spin(name):
        try:
            while True:
                pass
        finally:
            stopped.set()

    played = play([CALL, "Paris"], spin, {"tool_timeout": 0.3})
    assert results(played) == ["Error: TimeoutError: no result within 0.3 seconds"]
    assert stopped.wait(10)


@pytest.mark.parametrize(
    ("idempotent", "outages", "runs", "outcome"),
    [(True, 2, 3, 1), (True, 3, 3, None), (False, 1, 1, None), (None, 1, 1, None)],
)
def test_only_an_idempotent_tool_runs_again_after_an_outage(idempotent, outages, runs, outcome):
    orders = []

    def lookup(name):
        orders.append(name)
        if len(orders) <= outages:
            raise InfrastructureError("down")

    tool = lookup if idempotent is None else Tool(lookup, idempotent=idempotent)
    played = episode([CALL, "Paris"], env=lambda _: ToolEnv("?", [tool], outcome=lambda _: 1))
    assert (len(orders), played.outcome) == (runs, outcome)
    assert all("down" not in result for result in results(played))


def test_calls_whose_arguments_have_dates_for_keys_run_and_are_told_apart():
    def plan(days: dict[date, int]):
        return days

    calls = [f'<call>lookup {{"days": {{"2024-05-0{day}": 1}}}}' for day in (1, 2, 1)]
    played = play([*calls, "Paris"], plan, process=lambda *_: 0.2)
    assert results(played)[0] == '{"2024-05-01": 1}'
    assert [step.rewards["process"] for step in played.steps[:3]] == [0.2, 0.2, 0]


@pytest.mark.parametrize("grader", [lambda a: 1 / 0, lambda a: float("nan"), lambda a: "1"])
def test_a_grader_that_fails_leaves_the_episode_unscored(grader):
    played = play(["Paris"], outcome=grader)
    assert (played.outcome, played.reward, played.ending) == (None, None, Ending.ERROR)


def test_a_grader_can_ask_for_the_conversation_and_report_metrics():
    played = play([CALL, "x"], outcome=lambda answer, messages: Score(0.5, {"n": len(messages)}))
    assert (played.outcome, played.metrics) == (0.5, {"n": 4})


@pytest.mark.parametrize("room", [700, 20_000])
def test_a_long_result_is_shortened_inside_its_wrapper_and_says_so(room):
    played = play([CALL, "Paris"], lambda name: "x" * 100_000, {"room": room})
    prompt = played.steps[1].prompt_ids
    assert len(prompt) <= min(room, 9000)
    assert CHAT.template.decode(prompt).endswith("characters]<|im_end|>\n<|im_start|>assistant\n")


def test_filling_the_context_is_scored_as_the_agents_doing():
    played = play([CALL], settings={"room": 450})
    assert (played.ending, played.reward) == (Ending.OUT_OF_CONTEXT, -0.5)


def test_the_state_is_the_calls_and_results_whatever_the_wording():
    def state(reply):
        return play([reply, "Paris"]).steps[1].state

    assert state(CALL) == state(f"Let me see.\n{CALL}") != state(CALL.replace("Anna", "Ben"))


def test_an_episodes_sync_code_stays_on_one_thread():
    def env(task):
        database = sqlite3.connect(":memory:")
        tool = Tool(lambda name: database.execute("select 7").fetchone()[0], name="lookup")
        return ToolEnv("Where?", [tool], outcome=lambda _: database.close() or 1)

    played = episode([CALL, "Paris"], env=env)
    assert (results(played), played.outcome) == (["7"], 1)


def test_a_schema_comes_from_the_signature_and_docstring():
    def book(schema: "str", seats: int = 1, cabin: Literal["a", "b"] = "a"):
        """Book a flight.

        Args:
            seats: How many.
        """

    assert Tool(book).schema["function"] == {
        "name": "book",
        "description": "Book a flight.",
        "parameters": {
            "type": "object",
            "properties": {
                "schema": {"type": "string"},
                "seats": {"type": "integer", "default": 1, "description": "How many."},
                "cabin": {"type": "string", "enum": ["a", "b"], "default": "a"},
            },
            "required": ["schema"],
        },
    }
    with pytest.raises(UserError, match="named function"):
        Tool(lambda: 1)


def test_a_cancellation_inside_a_tool_is_its_own_failure():
    async def tool(name):
        raise asyncio.CancelledError

    assert "was cancelled" in results(play([CALL, "Paris"], tool))[0]


def test_a_tool_cannot_change_what_the_model_wrote_and_may_take_positions():
    played = play(['<call>lookup {"xs": [3, 1]}', "Paris"], lambda xs, /: xs.pop())
    assert results(played) == ["1"]
    assert "[3, 1]" in CHAT.template.decode(played.steps[1].prompt_ids)


def test_types_that_only_a_type_checker_imports_need_not_exist():
    def find(name: str) -> Record:  # noqa: F821
        return f"{name} lives in Paris"

    def outcome(answer: Answer, messages: list[Said]) -> bool:  # noqa: F821
        return answer == "Paris" and len(messages) > 1

    async def agent(policy, task):
        await policy.act([{"role": "user", "content": "Where?"}], tools=[find])
        return 1

    assert play([CALL, "Paris"], tool=find, outcome=outcome).outcome == 1
    assert episode(["Paris"], agent=agent).outcome == 1


def test_an_argument_whose_type_does_not_exist_is_named():
    def find(names: list[Name]): ...  # noqa: F821

    with pytest.raises(UserError, match=r"the type of names cannot be read.*Name"):
        Tool(find)
