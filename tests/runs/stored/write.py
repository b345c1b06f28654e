"""Writes the stored runs of a release. Run it with that release's source and tests on the path.

    python write.py FOLDER

FOLDER is a copy of this one, and is deleted afterwards, so that the runs have also been moved.
"""

import json
import shutil
import sys
import threading
from pathlib import Path

import tiny
import torch
from serving import eventually, send, served, user

import apprentice
from apprentice.runs.run import FORMAT
from apprentice.training.loop import Trainer
from apprentice.training.scoring import evaluate_recipe, evaluate_run


def stop_after(count, recipe, out):
    update = Trainer.update

    def stopping(self, *arguments):
        if self.updates == count:
            raise KeyboardInterrupt
        return update(self, *arguments)

    Trainer.update = stopping
    try:
        apprentice.train(recipe, out)
    except KeyboardInterrupt:
        return apprentice.Run.open(out)
    finally:
        Trainer.update = update


def serve(run):
    """Two answered questions, one of them rated and one corrected, and one that stays open."""
    with served(run, episode_timeout=3) as (url, _):

        def ask(text, answer):
            replies, request = [], {"model": "served-agent", "messages": user(text)}
            caller = threading.Thread(
                target=lambda: replies.append(send(f"{url}/v1/chat/completions", request)[1])
            )
            caller.start()
            (card,) = eventually(lambda: send(f"{url}/api/questions")[1]["questions"])
            if answer:
                send(f"{url}/api/questions/{card['id']}", {"answer": answer})
            caller.join()
            return replies[0].get("id")

        send(f"{url}/v1/feedback", {"id": ask("cost", "ten euros"), "score": 1})
        send(f"{url}/v1/feedback", {"id": ask("size", "large"), "score": 0, "answer": "small"})
        ask("weight", None)


def main(folder):
    torch.set_num_threads(1)
    if not (folder / "encoder").exists():
        tiny.save_encoder(folder / "encoder")
    expected = {}
    for name in ("stopped", "critic", "roles", "served"):
        recipe, out = (
            apprentice.load_recipe(folder / f"{name}.py"),
            folder / f"runs-{FORMAT}" / name,
        )
        run = stop_after(2, recipe, out) if name == "stopped" else apprentice.train(recipe, out)
        later = shutil.copytree(out, folder / "later")
        resumed = apprentice.train(recipe.with_settings(updates=4), later)
        splits = recipe.split_tasks()
        expected[name] = {
            "base": evaluate_recipe(recipe, {}).score["outcome"],
            "score": evaluate_run(run, {}).score["outcome"],
            "evaluation": [task.id for task in splits.evaluation],
            "validation": [task.id for task in splits.validation],
            "resumed_outcomes": [row["outcome"] for row in resumed.metrics],
            "resumed_tasks": [episode.task_id for episode in resumed.episodes(4)],
            "resumed_score": resumed.summary["after"]["outcome"],
        }
        shutil.rmtree(later)
    serve(run)
    (out.parent / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
