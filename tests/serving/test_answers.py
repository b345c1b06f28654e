"""A caller gets the agent's answer, and nothing is graded."""

import advised
import openai
import pytest
import scripted
from clients import advised_reply, ask, content, served, user

import apprentice
from apprentice import Env, Score, ToolEnv, Transition
from apprentice.errors import BrokenReference
from apprentice.rewards import exact_match
from apprentice.server import final_answer, over_http

REPLIES = {
    "Is it right": "Yes, correct",
    "Find a flaw": "Nothing to add",
    "Improve": "Rome",
    "Plan": "Think of Italy",
    "Draft": "Milan",
    "Result": "Rome",
    "Search": "<call>search {}",
}
graded = []


def grade(text, reference):
    graded.append(text)
    return exact_match(text, reference)


def strict(text, reference):
    raise BrokenReference("the reference is empty")


async def solver_and_critic(policy, task):
    solved = await policy.act(user(task["question"]), role="solver")
    text = solved.text
    review = await policy.act(user(f"Find a flaw: {text}"), role="critic")
    agrees = "Nothing" in review.text
    return Score(right := grade(text, task["answer"]), roles={"critic": agrees == right})


async def critic_without_a_role(policy, task):
    solved = await policy.act(messages := user(task["question"]))
    await policy.act([*messages, solved.message, *user("Find a flaw.")])
    return grade(solved.text, task.get("answer"))


async def draft_then_revise(policy, task):
    draft = await policy.act(messages := user("Draft it."))
    final = await policy.act([*messages, draft.message, *user("Improve it.")])
    return grade(final.text, task["gold"])


async def planner_and_solver(policy, task):
    plan = await policy.act([{"from": "human", "value": "Plan it."}], role="planner")
    solved = await policy.act(user(f"{plan.text}. Improve it."), role="solver")
    return grade(solved.message["content"], task["answer"])


async def reference_read_first(policy, task):
    reference = task["answer"]
    return strict((await policy.act(user(task["question"]))).text, reference)


async def named_answer(policy, task):
    texts = [(await policy.act(user(text))).text for text in ("Improve it.", "Draft it.")]
    return grade(final_answer(policy, max(texts)), "a reference of its own")


def say(endpoint, text):
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    return client.chat.completions.create(model="m", messages=user(text)).choices[0].message.content


@over_http
def critic_over_http(endpoint, task):
    text = say(endpoint, task["question"])
    say(endpoint, f"{text}. Is it right?")
    try:
        return grade(text, task["answer"])
    except Exception:
        return grade(text, "a fallback")


@over_http
def named_over_http(endpoint, task):
    text = say(endpoint, task["question"])
    say(endpoint, f"Find a flaw: {text}")
    return grade(endpoint.final_answer(text), task["answer"])


def search():
    """Search."""
    return "Italy"


async def rewards_its_calls(policy, task):
    reply = await policy.act(messages := user("Search"), tools=[search])
    reply.reward(exact_match(found := search(), task["answer"]))
    messages += [reply.message, reply.calls[0].result(found)]
    return grade((await policy.act(messages, tools=[search])).text, task["answer"])


def tool_env(task):
    return ToolEnv("Search", [search], outcome=lambda text: grade(text, "x"), process=grade)


class GradesEveryStep(ToolEnv):
    def __init__(self, task):
        super().__init__("Search", [search], outcome=lambda text: grade(text, "x"))
        self.reference = task["answer"]

    async def step(self, reply):
        after = await super().step(reply)
        return Transition(after.messages, {"f1": strict(reply.text, self.reference)})


def choose(prompt, _):
    return next((text for cue, text in REPLIES.items() if cue in prompt), "Rome")


def test_the_caller_gets_the_answer_and_it_is_not_graded(helper, monkeypatch):
    advised.reply_with(monkeypatch, choose)
    agents = [solver_and_critic, critic_without_a_role, draft_then_revise, planner_and_solver]
    agents += [reference_read_first, rewards_its_calls, named_answer]
    agents += [critic_over_http, named_over_http]
    code = [{"env": None, "agent": agent} for agent in agents]
    for settings in [*code, {"env": tool_env}, {"env": GradesEveryStep}]:
        graded.clear()
        with served(helper, **settings) as (url, _):
            status, body = reply = ask(url, "Capital?")
        assert status == 200, (settings, body)
        ending = body["choices"][0]["finish_reason"]
        assert (content(reply), ending, graded) == ("Rome", "stop", []), settings


def test_a_draft_that_earns_a_reward_is_not_served(recipe, recipe_file, out, monkeypatch):
    async def agent(policy, task):
        draft = await policy.act(messages := user("Draft it."))
        draft.reward(exact_match(draft.text, task["answer"]))
        final = await policy.act([*messages, draft.message, *user("Improve it.")])
        return grade(final.text, task["answer"])

    advised.reply_with(monkeypatch, choose)
    code, tasks = {"env": None, "agent": agent}, advised.tasks("Capital?")
    run = apprentice.train(recipe.with_settings(**code, eval_tasks=tasks, updates=0), out)
    graded.clear()
    with served(run, recipe_file, **code) as (url, _):
        assert (content(ask(url, "Capital?")), graded) == ("Rome", [])


def test_a_built_in_recipe_that_grades_every_step_is_served(model_folder, out, monkeypatch):
    question = {"id": "q", "question": "Where?", "answer": "Rome", "aliases": [], "dataset": "d"}
    tasks = [question | {"paragraphs": [["Italy", "It is in Rome."]], "evidence": [0]}]
    searching = '<call>search {"query": "Italy"}'
    advised.reply_with(monkeypatch, lambda text, _: "Rome" if "in Rome" in text else searching)
    data = {"tasks": tasks, "eval_tasks": tasks}
    recipe = apprentice.load_recipe("multihop").with_settings(model=model_folder, **data)
    run = apprentice.train(recipe.with_settings(updates=0, imitation_examples=0), out)
    with served(run, **data) as (url, _):
        assert content(ask(url, "Where?")) == "Rome"


def test_naming_the_answer_changes_nothing_in_training():
    graded.clear()
    assert scripted.episode(["b", "a"], agent=named_answer).outcome == 0 and graded == ["b"]


@pytest.mark.parametrize(("draft", "final"), [("yes", "no"), ("Milan", "No, it is Rome")])
def test_a_revision_is_not_taken_for_a_verdict(helper, monkeypatch, draft, final):
    async def agent(policy, task):
        first = await policy.act(messages := user(task["question"]))
        await policy.act([*messages, first.message, *user("Is it right? Answer again.")])

    advised.reply_with(monkeypatch, lambda prompt, _: final if "again" in prompt else draft)
    with served(helper, env=None, agent=agent) as (url, _):
        assert content(ask(url, "q")) == final


def test_an_experts_answer_is_served_and_stored_though_a_critic_follows(helper, monkeypatch):
    def choose(prompt, seed):
        return "Nothing" if "Find a flaw" in prompt else advised.always_asking(prompt, seed)

    advised.reply_with(monkeypatch, choose)
    with served(helper, env=None, agent=solver_and_critic) as (url, service):
        assert content(advised_reply(url, "red hat", "attic", share=True)) == "attic"
        assert next(service.memory.entries()).text == "attic"


def test_an_agent_that_fails_or_runs_out_has_no_answer(helper, monkeypatch):
    async def failing(policy, task):
        await policy.act(user("q"))
        raise ValueError("a bug")

    advised.reply_with(monkeypatch, lambda *_: "Milan")
    with served(helper, env=None, agent=failing) as (url, _):
        assert ask(url, "q")[0] == 500
    with served(helper, env=None, agent=draft_then_revise, max_turns=1) as (url, _):
        (choice,) = ask(url, "q")[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")


def test_a_name_or_a_decision_is_not_taken_for_a_review(helper, monkeypatch):
    def two_steps(role="agent", read=lambda task: None):
        async def agent(policy, task):
            await policy.act(user("Think."))
            read(task)
            return grade((await policy.act(user("Decide."), role=role)).text, task["answer"])

        return agent

    advised.reply_with(monkeypatch, lambda prompt, _: "Approved" if "Decide" in prompt else "Hm")
    agents = [two_steps(role) for role in ("agent", "checkout", "upgrade", "check_in")]
    agents += [two_steps(read=lambda t: [t.get(n) for n in ("preferences", "shipping_label")])]
    agents += [two_steps(read=lambda task: task.get("label", "none"))]
    for number, agent in enumerate(agents):
        with served(helper, env=None, agent=agent) as (url, _):
            assert content(ask(url, "q")) == "Approved", number


def test_the_reply_that_a_built_in_grader_gets_is_the_answer(helper, monkeypatch):
    async def prose_critic(policy, task):
        text = (await policy.act(user("Improve it."))).text
        agrees = "Nothing" in (await policy.act(user(f"Find a flaw: {text}"))).text
        return exact_match(text, task["answer"]) * agrees

    async def grades_both(policy, task):
        draft, final = [(await policy.act(user(text))).text for text in ("Draft", "Improve")]
        return -exact_match(draft, task["answer"]) + exact_match(final, task["answer"])

    async def votes(policy, task):
        reference = task["answer"]
        texts = [(await policy.act(user(text))).text for text in ("Improve", "Improve", "Draft")]
        return exact_match(max(texts, key=texts.count), [reference])

    advised.reply_with(monkeypatch, choose)
    for agent in (prose_critic, grades_both, votes):
        with served(helper, env=None, agent=agent) as (url, _):
            assert content(ask(url, "q")) == "Rome", agent


def test_a_reference_that_was_taken_early_ends_the_episode_when_it_is_used(helper, monkeypatch):
    class Guess(Env):
        def __init__(self, task):
            self.number = task["answer"]

        def reset(self):
            return user("Guess my number.")

        def step(self, reply):
            graded.append(is_right := reply.text.strip() == str(self.number))
            return Transition(user("Guess again."), terminated=is_right)

    async def tidies_it_first(policy, task):
        reference = task["answer"].strip().lower()
        graded.append((await policy.act(user("q"))).text != reference)

    async def passes_the_task(policy, task):
        text = (await policy.act(user("{question}".format(**task)))).text
        graded.append("Is {} the same as {answer}?".format(text, **task))

    advised.reply_with(monkeypatch, choose)
    graded.clear()
    agents = [{"env": None, "agent": agent} for agent in (tidies_it_first, passes_the_task)]
    for settings in [{"env": Guess}, *agents]:
        with served(helper, **settings) as (url, _):
            assert (content(ask(url, "q")), graded) == ("Rome", []), settings
