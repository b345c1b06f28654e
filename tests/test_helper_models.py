import gc
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import scripted
import tiny
import torch
from clients import eventually
from fake_openai import reply, serving
from transformers import AutoModelForCausalLM

from apprentice import InfrastructureError, ToolEnv
from apprentice.advice import OpenAIExpert, Question
from apprentice.engine.sampling.sampler import Sampler
from apprentice.envs import DialogueEnv, ModelUser, WorldModel
from apprentice.helper_models import HelperModel, LocalModel
from apprentice.rewards import Judge

THOUGHTS = [
    "<think>secret</think>\n\n",
    "The prompt opened this secret.\n</think>\n",
    "<think>It says </think>, a secret.</think>",
    "<think>one secret</think> <think>another secret</think>",
    "<thinking>secret</thinking>",
    "[THINK]secret[/THINK]",
    "<|channel>thought\nsecret<channel|>",
    "<|channel|>analysis<|message|>secret<|end|><|start|>assistant<|channel|>final<|message|>",
]


class Reciter:
    def __init__(self, *replies):
        self.replies = iter(replies)

    def say(self, messages):
        return next(self.replies)


class Own(Reciter, HelperModel):
    pass


@pytest.mark.parametrize("thought", THOUGHTS)
def test_a_helpers_reasoning_never_reaches_the_agent(thought):
    user = ModelUser(Own(f"{thought}Help!", f"{thought}LEAVE 8"), "Curt.", "goal")
    episode = scripted.episode(["Done."], env=lambda _: DialogueEnv(user, outcome=lambda: 1))
    assert episode.messages[0]["content"] == "Help!" and episode.reward == pytest.approx(1.2)
    world = WorldModel(Own(f"{thought}1 ahead"), "2 ahead", lambda _: (0, False))
    assert world.step("forward")[0] == "1 ahead"
    assert Judge(Own(f"{thought}Yes"), ["Good."]).score("task", "text") == 1


def test_reasoning_that_was_cut_off_is_no_reply():
    with pytest.raises(InfrastructureError) as failure:
        Own("<think>my secret goal is").say([])
    assert "secret" not in str(failure.value)
    assert Own("Hello. <think>my secret").say([]) == "Hello."
    assert Own(" I think <b>so</b>.\n").say([]) == " I think <b>so</b>.\n"


@pytest.mark.parametrize(
    "content",
    [
        "<think>secret</think>Rome",
        [{"type": "thinking", "thinking": "secret"}, {"type": "text", "text": "Rome"}],
    ],
)
def test_a_hosted_experts_answer_has_no_reasoning(content):
    with serving(lambda _: reply(content)) as (url, _):
        assert OpenAIExpert("big", url)(Question({}, [{"role": "user", "content": "q"}])) == "Rome"


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507"])
def test_a_local_helper_is_not_asked_to_reason(tmp_path, template):
    tokenizer = tiny.tokenizer(tiny.real_template(template), added=["<think>", "</think>"])
    local = LocalModel(tiny.save_model(tmp_path, with_tokenizer=tokenizer))
    prompt = tokenizer.decode(local._prompt([{"role": "user", "content": "q"}]))
    assert prompt.endswith("</think>\n\n")


def question(text):
    return [{"role": "user", "content": text}]


def plain_logits(model_folder, text):
    ids = scripted.CHAT.template.encode(question(text))
    return AutoModelForCausalLM.from_pretrained(model_folder)(torch.tensor([ids])).logits[0, -1]


def test_callers_together_get_what_plain_transformers_gives_each(model_folder):
    local, texts = LocalModel(model_folder, max_tokens=5), [f"text {n} " * n for n in range(1, 13)]
    with ThreadPoolExecutor(12) as pool:
        said = list(pool.map(lambda text: local.say(question(text)), texts))
        orders = list(pool.map(lambda text: local.choose(question(text), "ABCDE", 5), texts))
    plain, template = AutoModelForCausalLM.from_pretrained(model_folder), scripted.CHAT.template
    for text, own, order in zip(texts, said, orders, strict=True):
        ids = template.encode(question(text))
        whole = plain.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=5)[0].tolist()
        assert own == template.decode(scripted.CHAT.body(whole[len(ids) :]))
        logits, id_of = plain_logits(model_folder, text), template.tokenizer.convert_tokens_to_ids
        assert order == sorted("ABCDE", key=lambda letter: -logits[id_of(letter)])


def test_a_judge_reads_a_text_once_for_its_whole_rubric(model_folder):
    def tokens_for(rubric):
        judge = Judge(local := LocalModel(model_folder), rubric)
        judge.score("task", "a long text " * 40)
        return local._backend.tokens_computed

    assert tokens_for(["One.", "Two.", "Three."]) < 1.5 * tokens_for(["One."])


def test_a_prompt_larger_than_the_cache_is_answered_and_one_past_the_context_refused(
    model_folder, monkeypatch
):
    monkeypatch.setattr("apprentice.helper_models._CACHE_GB", 1e-5)
    local, text = LocalModel(model_folder, max_tokens=1), "long " * 40
    assert local._backend.sampler.capacity < 40
    expected = scripted.CHAT.template.decode([plain_logits(model_folder, text).argmax().item()])
    assert local.say(question(text)) == expected
    with pytest.raises(ValueError, match="passes the helper model's context"):
        local.say(question("long " * 50_000))


@pytest.mark.parametrize("arguments", [("say",), ("choose", "AB", 1)])
def test_a_busy_batch_counts_against_no_deadline(model_folder, monkeypatch, arguments):
    local, step = LocalModel(model_folder, max_tokens=1), Sampler._step
    monkeypatch.setattr(Sampler, "_step", lambda *given: time.sleep(1.2) or step(*given))

    def outcome(answer):
        getattr(local, arguments[0])(question("q"), *arguments[1:])
        return 1

    episode = scripted.episode(["a"], env=lambda _: ToolEnv("q", outcome=outcome), tool_timeout=1)
    assert episode.outcome == 1


def test_a_failed_pass_fails_its_callers_and_no_later_ones(model_folder, monkeypatch):
    local = LocalModel(model_folder, max_tokens=2)
    expected = local.say(question("q"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Sampler, "_step", lambda *_: 1 / 0)
        local.say(question("q"))
    assert local.say(question("q")) == expected


def test_a_forked_process_can_go_on_asking(model_folder):
    local = LocalModel(model_folder, max_tokens=2)
    expected = local.say(question("q"))
    child = get_context("fork").Process(
        target=lambda: os._exit(local.say(question("q")) != expected), daemon=True
    )
    child.start()
    child.join(20)
    assert child.exitcode == 0


def test_a_discarded_model_is_freed(model_folder):
    (local := LocalModel(model_folder, max_tokens=1)).say(question("q"))
    network = weakref.ref(local._backend.model.network)
    del local
    eventually(lambda: gc.collect() >= 0 and network() is None)
