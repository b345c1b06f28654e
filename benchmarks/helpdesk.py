"""A `helpdesk` run beside an oracle, and served: does it reuse answers whose words are new?

The server gets a copy of the run, whose own memory stays as it is.
"""

import argparse
import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
from common import serving

from apprentice import Run
from apprentice.recipes.helpdesk import THINGS, WORDINGS, recipe

ANSWERS = {
    "place": "Zeppelin hangar,bay 77,rooftop shed,Kestrel suite,mailroom".split(","),
    "keeper": "Oluwaseun,Mrs Vanterpool,Xiadani,Jean-Luc,Thandiwe Moyo".split(","),
}
"""Neither the training nor the evaluation has these."""


def oracle():
    """It asks for each fact of an office exactly once."""
    facts = {wording.format(t): (t, k) for t in THINGS for k in WORDINGS for wording in WORDINGS[k]}
    asked = {(task["office"], facts[task["question"]]) for task in recipe.eval_tasks}
    return 1 - recipe.advice_cost * len(asked) / len(recipe.eval_tasks)


def ask(client, office, question, answer):
    """The reply, and whether the expert was asked for it. They share `answer`."""
    body = {"model": "run-agent", "messages": [{"role": "user", "content": question}]}
    with ThreadPoolExecutor(1) as pool:
        body["task"], was_asked = {"office": office}, False
        reply = pool.submit(client.post, "/v1/chat/completions", json=body)
        while not reply.done():
            for waiting in client.get("/api/questions").json()["questions"]:
                given, was_asked = {"answer": answer, "share": True}, True
                client.post(f"/api/questions/{waiting['id']}", json=given).raise_for_status()
            time.sleep(0.05)
    return reply.result().json()["choices"][0]["message"]["content"], was_asked


def served(client):
    """Each answer is followed by its question in other words, and by the thing's other fact."""
    numbers, reused, asked_again = random.Random(0), 0, 0
    cases = [(kind, answer) for kind in ANSWERS for answer in ANSWERS[kind]]
    for thing, (kind, answer) in zip(THINGS, cases, strict=True):
        first, again = (wording.format(thing) for wording in numbers.sample(WORDINGS[kind], 2))
        (other,) = WORDINGS.keys() - {kind}
        ask(client, "new", first, answer)
        reused += ask(client, "new", again, answer) == (answer, False)
        different = numbers.choice(WORDINGS[other]).format(thing)
        asked_again += ask(client, "new", different, numbers.choice(ANSWERS[other]))[1]
    print(f"It reused {reused} of 10 answers, and asked for {asked_again} of 10 other facts.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    run = Run.open(parser.parse_args().run)
    print(f"Score: {run.summary['after']['outcome']:.3f}. Oracle: {oracle():.3f}.")
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(run.path, f"{folder}/run", ignore=shutil.ignore_patterns("serving"))
        with serving(copy) as url:
            served(httpx2.Client(base_url=url.removesuffix("/v1"), timeout=120))
