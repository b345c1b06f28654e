"""The real loop around an agent whose replies are scripted."""

import math
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import scripted

from apprentice import Recipe, ToolEnv
from apprentice.launch import trainer_for
from apprentice.rewards import exact_match
from apprentice.training.sources.demonstrations import demonstrations
from apprentice.training.sources.rollouts import Rollouts

ASK = "<call>ask_expert {}"


def env(task):
    return ToolEnv(task["question"], outcome=lambda answer: exact_match(answer, task["answer"]))


def tasks(*questions, prefix="secret", **fields):
    """Every answer is unique, so a prompt shows whose answers it was given."""
    return [
        {"id": f"{prefix}{n}", "question": question, "answer": f"{prefix}{n}x", **fields}
        for n, question in enumerate(questions)
    ]


def recipe(model, encoder, **settings):
    defaults = {"env": env, "expert": "dataset", "memory": True, "device": "cpu", "lora_rank": 2}
    defaults["asking"] = "sampled" if settings.get("expert", True) else "confidence"
    sizes = {"updates": 2, "tasks_per_update": 1, "group_size": 2, "max_turn_tokens": 40}
    return Recipe(model=model, memory_encoder=encoder, **defaults | sizes | settings)


def prompt(step):
    return scripted.CHAT.template.decode(step.prompt_ids)


class Sure(str):
    """A reply with the probability that the model gives it."""

    def __new__(cls, text, probability):
        own = super().__new__(cls, text)
        own.probability = probability
        return own


def reply_with(monkeypatch, choose):
    """Replace sampling by `choose(prompt, seed)`. Everything around it stays real."""
    from concurrent.futures import Future

    from apprentice import Step

    tokenizer = scripted.CHAT.template.tokenizer

    def submit(self, prompt_ids, params, *_):
        text = choose(tokenizer.decode(prompt_ids), params.seed)
        cut_off = isinstance(text, scripted.CutOff)
        ids = tokenizer.encode(text, add_special_tokens=False)
        future = Future()
        ids += [] if cut_off else [tokenizer.eos_token_id]
        logprobs = [math.log(text.probability) / len(ids)] * len(ids) if type(text) is Sure else []
        future.set_result(Step(prompt_ids, ids, logprobs, cut_off=cut_off, version=self.version))
        return future

    monkeypatch.setattr("apprentice.engine.sampling.sampler.Sampler.submit", submit)


def always_asking(prompt, seed):
    if "Write a short lesson" in prompt:
        return "red hat lesson " + prompt.rpartition("Result: ")[2].split()[0]
    return "unsure" if "is away" in prompt else ASK


def play(trainer, count=1):
    """A batch, whose advice is then stored as an update would store it."""
    episodes = trainer.rollouts.play(count, 0)
    trainer.advisor.remember(episodes)
    return episodes


@contextmanager
def trainer(recipe):
    splits = recipe.split_tasks()
    with trainer_for(recipe, splits) as real:
        (ability,) = real.player.abilities
        ability.begin(splits.train)
        rollouts = Rollouts(real.player, real.sync, splits.train)
        shown = partial(demonstrations, real.player, splits, rollouts.draw)
        yield SimpleNamespace(rollouts=rollouts, advisor=ability.advisor, demonstrations=shown)
