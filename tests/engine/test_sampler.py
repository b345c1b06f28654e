import threading
from concurrent.futures import Future, wait
from functools import partial
from threading import Thread

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from tiny import token_mean

from apprentice import Step
from apprentice.algorithms.losses import likelihood
from apprentice.engine.learning.learner import Learner
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.engine.model import Model
from apprentice.engine.sampling.drafts import Drafter
from apprentice.engine.sampling.params import SamplingParams
from apprentice.engine.sampling.request import Request, draw
from apprentice.engine.sampling.sampler import Sampler

PROMPTS = [step.prompt_ids for step in tiny.forked_steps()]


def serve(sampler, client):
    done = Future()

    def run():
        try:
            done.set_result(client())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    sampler.serve(until=done)
    return done.result()


def sample(sampler, prompts, max_tokens=8, temperature=1.0, first_seed=0):
    futures = [
        sampler.submit(prompt, SamplingParams(max_tokens, temperature, seed))
        for seed, prompt in enumerate(prompts, first_seed)
    ]
    return serve(sampler, lambda: [future.result() for future in futures])


def with_logits(logits, token_ids):
    network = tiny.network(vocabulary=len(logits))
    network.lm_head = torch.nn.Linear(32, len(logits))
    network.lm_head.weight.data.zero_()
    network.lm_head.bias.data = torch.tensor(logits)
    return Model(network, token_ids)


@pytest.mark.parametrize("capacity", [40, 10_000])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_equal_plain_transformers_also_in_a_small_cache(family, capacity):
    plain = tiny.network(family)
    steps = sample(Sampler(tiny.model(family), {1, 2, 3}, capacity, 20), PROMPTS, temperature=0.8)
    assert len({len(step.action_ids) for step in steps}) > 1
    for step in steps:
        assert step.logprobs == pytest.approx(
            tiny.row_logprobs(plain, step, 0.8).tolist(), abs=1e-4
        )


def test_a_long_prompt_that_was_evicted_is_computed_again():
    sampler, plain = Sampler(tiny.model(), (), 320, 1000), tiny.network()
    prompts = torch.randint(40, (4, 140), generator=torch.Generator().manual_seed(0)).tolist()

    def in_turn():
        return [sampler.submit(prompts[n], SamplingParams(3)).result() for n in (0, 0, 1, 2, 3, 0)]

    for step in serve(sampler, in_turn):
        assert step.logprobs == pytest.approx(tiny.row_logprobs(plain, step).tolist(), abs=1e-4)


def test_greedy_sampling_equals_generate():
    (step,) = sample(Sampler(tiny.model(), {99}, 100, 100), PROMPTS[:1], temperature=0)
    expected = tiny.network().generate(torch.tensor(PROMPTS[:1]), max_new_tokens=8, do_sample=False)
    assert step.prompt_ids + step.action_ids == expected[0].tolist()


def test_a_reply_depends_on_its_seed_and_not_on_its_batch():
    sampler = Sampler(tiny.model(), {1}, 10_000, 1000)
    together = sample(sampler, PROMPTS)
    alone = [sample(sampler, [prompt], first_seed=n)[0] for n, prompt in enumerate(PROMPTS)]
    assert [step.action_ids for step in together] == [step.action_ids for step in alone]


def test_each_distinct_token_is_computed_once_across_turns_siblings_and_tasks():
    sampler = Sampler(tiny.model(), {1}, 10_000, 1000)

    def two_turns():
        first = [
            sampler.submit(prompt, SamplingParams(4, seed=n)) for n, prompt in enumerate(PROMPTS)
        ]
        steps = [future.result() for future in first]
        later = [[*step.prompt_ids, *step.action_ids, 7, 8] for step in steps]
        return steps + [
            sampler.submit(prompt, SamplingParams(4)).result() for prompt in later + PROMPTS
        ]

    rows = [step.prompt_ids + step.action_ids for step in serve(sampler, two_turns)]
    assert sampler.tokens_computed == len({tuple(r[:n]) for r in rows for n in range(1, len(r))})


def test_a_replys_tokens_are_counted_before_it_is_handed_over():
    sampler, counts = Sampler(tiny.model(), {1}, 100, 100), []
    reply = sampler.submit([3, 4, 5], SamplingParams(1))
    reply.add_done_callback(lambda _: counts.append(sampler.tokens_computed))
    sampler.serve(until=reply)
    assert counts == [3]


def test_draws_follow_the_distribution():
    logprobs = torch.randn(1, 11, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    requests = [Request(Step([], []), SamplingParams(1, seed=seed)) for seed in range(20_000)]
    counts = draw(logprobs, torch.zeros(20_000, dtype=torch.long), requests).bincount()
    expected = logprobs[0].double().softmax(-1) * 20_000
    assert chisquare(counts, expected).pvalue > 0.01


def test_sampler_and_learner_apply_temperature_alike():
    model = with_logits([2.0, 1.0, 0.0], range(3))
    steps = sample(Sampler(model, {9}, 1000, 100), [[1]] * 8, max_tokens=1, temperature=0.5)
    step = next(step for step in steps if step.action_ids == [0])
    step.advantages = [1.0]
    assert step.logprobs == pytest.approx([-0.1429], abs=1e-4)
    assert Learner(model, 100).backward(token_mean([step]), likelihood, 0.5).logprob_gap < 1e-6


@pytest.mark.parametrize("outsider", [4, 12])
def test_ids_outside_the_tokenizer_are_never_sampled(outsider):
    model = with_logits([50.0 * (n == outsider) for n in range(16)], set(range(10)) - {4})
    steps = sample(Sampler(model, {99}, 1000, 100), [[1]] * 8)
    for step in steps:
        assert outsider not in step.action_ids
        assert step.logprobs == pytest.approx([-2.1972] * 8, abs=1e-4)
        step.advantages = [1.0] * 8
    assert Learner(model, 100).backward(token_mean(steps), likelihood, 1.0).logprob_gap < 1e-6


def test_a_stop_token_at_the_cap_is_finished_and_not_cut_off():
    model = with_logits([30.0 * (n in (5, 7)) for n in range(10)], range(10))
    steps = sample(Sampler(model, {2, 7}, 1000, 100), [[1]] * 30, max_tokens=2)
    endings = {(tuple(step.action_ids), step.cut_off) for step in steps}
    assert endings == {((7,), False), ((5, 7), False), ((5, 5), True)}


def test_after_an_update_the_sampler_has_the_new_weights_and_no_old_cache():
    model = tiny.model(lora_rank=4)
    sampler = Sampler(model, {1}, 10_000, 1000)
    old = sample(sampler, PROMPTS)
    Learner(model, 1000).backward(token_mean(tiny.forked_steps()), likelihood, 1.0)
    Optimizer(model.trainable, 1.0).step(0.05)
    new = sample(sampler, PROMPTS)
    model.network.set_attn_implementation("eager")
    assert [step.logprobs for step in old] != [step.logprobs for step in new]
    for step in new:
        assert step.logprobs == pytest.approx(
            tiny.row_logprobs(model.network, step).tolist(), abs=1e-4
        )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_merged_and_fused_adapters_sample_what_peft_computes(family):
    model = tiny.model(family, lora_rank=2)
    model.load_weights({name: torch.randn_like(p) / 10 for name, p in model.trainable.items()})
    config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    plain = get_peft_model(tiny.network(family), config).get_base_model()
    plain.load_state_dict(model.weights(), strict=False)
    for step in sample(Sampler(model, {1}, 10_000, 1000), PROMPTS[:3]):
        assert step.logprobs == pytest.approx(tiny.row_logprobs(plain, step).tolist(), abs=1e-4)


def test_a_cancelled_request_gives_up_its_place():
    sampler = Sampler(tiny.model(), {99}, 1010, 1000)
    sampler.submit([1], SamplingParams(1000)).cancel()
    assert len(sample(sampler, [[2]], max_tokens=20)[0].action_ids) == 20
    assert sampler.tokens_computed < 30


@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("capacity", [60, 10_000])
@pytest.mark.parametrize("family", ["llama", "sliding"])
def test_guessing_ahead_gives_the_same_replies_in_fewer_passes(family, capacity, temperature):
    def played(speculates, earlier=()):
        model, passes = tiny.model(family), []
        model.decoder.register_forward_hook(lambda *_: passes.append(1))
        sampler = Sampler(model, {1}, capacity, 1000, speculates=speculates)
        sampler.serve = partial(sampler.serve, earlier=earlier)
        return sample(sampler, PROMPTS[:6], 12, temperature), len(passes)

    expected, plain_passes = played(False)
    # Right at first and wrong from the middle on, so that guesses are both taken and dropped.
    earlier = [[*step.action_ids[:6], 5, 6, 7] for step in expected] * 9
    steps, passes = played(True, earlier)
    assert passes < plain_passes
    assert [step.action_ids for step in steps] == [step.action_ids for step in expected]
    for step in steps:
        oracle = tiny.row_logprobs(tiny.network(family), step, temperature or 1.0)
        assert step.logprobs == pytest.approx(oracle.tolist(), abs=1e-4)


def test_guesses_copy_from_the_prompt_only_once_copying_has_paid():
    def request(prompt, reply):
        return Request(Step(prompt, reply), SamplingParams(20))

    drafter, started = Drafter({9}), request([21, 22, 23, 24, 9, 25], [21])
    assert drafter.draft(started, 1) == []
    for _ in range(20):
        drafter.finish(request([1, 2, 3, 4, 5], [1, 2, 3, 4, 5]))
    assert drafter.draft(started, 1) == [22, 23, 24]


@pytest.mark.parametrize("family", ["llama", *tiny.ROW_FAMILIES])
def test_scores_of_given_actions_equal_plain_transformers(family):
    steps = [*tiny.forked_steps(), Step([3, 4], [1, 2, *range(3, 40)] * 2)]
    sampler = Sampler(tiny.model(family), {1, 2}, 2000, 100, speculates=True)
    futures, done = sampler.score(steps), Future()
    Thread(target=lambda: done.set_result(wait(futures)), daemon=True).start()
    sampler.serve(until=done)
    for step, future in zip(steps, futures, strict=True):
        expected = tiny.row_logprobs(tiny.network(family), step).tolist()
        assert future.result().action_ids == step.action_ids
        assert future.result().logprobs == pytest.approx(expected, abs=1e-4)


def test_a_model_that_runs_as_rows_reads_a_prompt_once_for_all_its_options():
    family = next(iter(tiny.ROW_FAMILIES))
    steps = [Step(prompt, [token]) for prompt in ([5, 6, 7], [3, 4, 5]) for token in range(4)]
    sampler = Sampler(tiny.model(family), {1, 2}, 2000, 100)
    futures, done = sampler.score(steps), Future()
    Thread(target=lambda: done.set_result(wait(futures)), daemon=True).start()
    sampler.serve(until=done)
    expected = [tiny.row_logprobs(tiny.network(family), step).item() for step in steps]
    assert [f.result().logprobs[0] for f in futures] == pytest.approx(expected, abs=1e-4)
    assert sampler.tokens_computed == 6
