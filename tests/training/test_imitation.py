import random
from itertools import groupby

import apprentice
from apprentice import Step, ToolEnv
from apprentice.training.sources.demonstrations import in_order


def test_demonstrations_about_one_document_go_side_by_side():
    examples = [[Step([0] * 70 + [n % 5] * 60 + [n], [1])] for n in range(60)]
    ordered = in_order(examples, 4, random.Random(0))
    assert sorted(example[0].prompt_ids[-1] for example in ordered) == list(range(60))
    runs = [len(list(run)) for _, run in groupby(ordered, lambda e: e[0].prompt_ids[70])]
    assert len(runs) > 5 and all(length % 4 == 0 for length in runs)


def test_short_questions_are_simply_shuffled():
    examples = [[Step([0] * 70 + [n % 5] * 10, [n])] for n in range(60)]
    assert in_order(examples, 4, random.Random(0)) == random.Random(0).sample(examples, 60)


def test_no_advice_is_given_on_replies_that_imitation_is_yet_to_teach(recipe, out, caplog):
    recipe = recipe.with_settings(
        env=lambda _: ToolEnv("q", outcome=lambda answer: answer == "right"),
        demonstrator=lambda _: ["right"],
    )
    apprentice.train(recipe.with_settings(imitation_examples=6, updates=0), out)
    assert "Evaluating before: " in caplog.text and "Evaluating untrained: " not in caplog.text
