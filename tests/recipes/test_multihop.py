import json

import pytest
import scripted

import apprentice
from apprentice import UserError, load_recipe
from apprentice.cli.check import audit_recipe
from apprentice.recipes.multihop import read_questions

QUESTION = "In which town was the author of Blue Harbour born?"
CONTEXT = [
    ["Ida Moss", ["Ida Moss is a writer.", " She was born in Kelby."]],
    ["Blue Harbour (novel)", ["Blue Harbour is by Ida Moss."]],
    ["Tea", ["Tea is a drink."]],
]
MAKERS = {
    "_id": "q",
    "question": QUESTION,
    "answer": "Kelby",
    "context": CONTEXT,
    "supporting_facts": [["Ida Moss", 1], ["Blue Harbour (novel)", 0]],
}
HUB = {
    "id": "q",
    "question": QUESTION,
    "answer": "Kelby",
    "context": {"title": [t for t, _ in CONTEXT], "sentences": [s for _, s in CONTEXT]},
    "supporting_facts": {"title": ["Ida Moss", "Blue Harbour (novel)"], "sent_id": [1, 0]},
}
MUSIQUE = {
    "id": "m",
    "question": QUESTION,
    "answer": "Kelby",
    "answer_aliases": ["Kelby town"],
    "paragraphs": [
        {"title": "Ida Moss", "paragraph_text": "She likes tea.", "is_supporting": False},
        {"title": "Ida Moss", "paragraph_text": "She was born in Kelby.", "is_supporting": True},
    ],
}


@pytest.fixture
def write(tmp_path):
    def file(*records):
        (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, records)))
        return str(tmp_path / "q.jsonl")

    return file


def search(query):
    return f'<call>search {{"query": "{query}"}}'


def play(file, replies, **settings):
    recipe = load_recipe("multihop").with_settings(tasks=file, eval_tasks=file, **settings)
    splits = recipe.split_tasks()
    prepared = recipe.prepare(splits)
    return scripted.episode(replies, env=lambda _: prepared.env(splits.train[0].data), max_turns=4)


def test_the_makers_layout_and_the_hubs_give_the_same_task(write):
    assert list(read_questions(write(MAKERS))) == list(read_questions(write(HUB)))
    with pytest.raises(UserError, match="record 1, is not a labelled"):
        list(read_questions(write(HUB | {"answer": None})))


def test_each_new_supporting_paragraph_pays_once(write):
    played = play(
        write(MAKERS), [search("Blue Harbour"), search("tea"), search("Ida Moss"), "Kelby"]
    )
    assert [step.reward for step in played.steps] == [0.25, 0, 0.25, 1]
    assert (played.outcome, played.metrics["hotpotqa/evidence_recall"]) == (1, 1)


def test_in_musique_a_title_is_no_key_and_an_alias_is_right(write):
    played = play(write(MUSIQUE), [search("tea"), "Kelby town"])
    assert (played.outcome, played.metrics["musique/evidence_recall"]) == (1, 0)


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([search("tea"), "Kelby"], 1),
        (["Kelby or York"], 0),
        (["<call>search", "Kelby"], -0.5),
        ([scripted.CutOff("Kelby")], -0.5),
        ([search("tea")], -0.5),
        (["<call>search"], -1),
    ],
)
def test_the_format_gated_reward(write, replies, reward):
    played = play(write(MAKERS), replies, answer_reward="format_gated", evidence_reward=0)
    assert played.reward == reward


def test_naive_rag_retrieves_once_and_offers_no_tool(write):
    played = play(write(MAKERS), ["Kelby"], naive_rag=True)
    prompt = scripted.CHAT.template.decode(played.steps[0].prompt_ids)
    assert "born in Kelby" in prompt and "Tools" not in prompt


def test_it_imitates_trains_and_scores_each_data_set_apart(write, model_folder, out):
    file = write(MAKERS, MAKERS | {"_id": "w", "evidences": []}, MUSIQUE)
    settings = {"model": model_folder, "tasks": file, "eval_tasks": file, "max_turn_tokens": 8}
    recipe = load_recipe("multihop").with_settings(updates=1, **settings)
    assert [finding.kind for finding in audit_recipe(recipe, 3).findings] == ["shared tasks"]
    names = apprentice.train(recipe, out).summary["after"]["metrics"]
    assert {name.partition("/")[0] for name in names} == {"hotpotqa", "2wiki", "musique"}


def test_a_demonstration_searches_for_what_the_agent_has_read(write):
    file = write(MAKERS | {"question": "Where does the author of Blue Harbour come from?"})
    recipe = load_recipe("multihop").with_settings(tasks=file, eval_tasks=file, max_turns=3)
    splits = recipe.split_tasks()
    task = splits.train[0].data
    *calls, answer = recipe.prepare(splits).demonstrator(task)
    assert [call.arguments["query"] for call in calls] == [task["question"], "Ida Moss"]
    assert answer == "Kelby"


@pytest.mark.parametrize("repeats", [True, False])
def test_results_end_with_the_question_if_asked_to(write, repeats):
    played = play(write(MAKERS), [search("tea"), "Kelby"], repeat_question=repeats)
    assert played.messages[-2]["content"].endswith(QUESTION) == repeats
