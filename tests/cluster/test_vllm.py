import os

import fake_vllm
import pydantic
import pytest
import tiny

import apprentice
from apprentice import Ending, UserError
from apprentice.engine.sampling.params import SamplingParams
from apprentice.errors import StopRun
from apprentice.models.vllm import request_for


@pytest.fixture
def server(model_folder, monkeypatch):
    monkeypatch.setattr("apprentice.models.vllm.RETRY_DELAYS", (0, 0))
    return fake_vllm.FakeVllm(model_folder)


@pytest.fixture
def train(server, recipe, out):
    def run(**changes):
        with server.running() as url:
            settings = {"vllm_url": f"{url}/v1", "temperature": 0.7, "eval_limit": 1, "updates": 3}
            return apprentice.train(recipe.with_settings(**settings | changes), out)

    return run


def test_the_schemas_refuse_what_vllm_would_ignore_or_refuse():
    request = request_for("m", [1], SamplingParams(4), [2])
    assert fake_vllm.checked("CompletionRequest", request)
    for change in ({"return_ids": True}, {"seed": 2**63}, {"top_k": "all"}):
        with pytest.raises(pydantic.ValidationError):
            fake_vllm.checked("CompletionRequest", request | change)


def test_the_schemas_refuse_a_reply_that_vllm_would_not_send():
    choice = {"index": 0, "text": "", "finish_reason": "stop", "token_ids": [1], "logprobs": None}
    assert fake_vllm.checked("CompletionResponseChoice", choice)
    for change in ({"ids": [1]}, {"token_ids": ["1"]}, {"finish_reason": "eos"}):
        with pytest.raises(pydantic.ValidationError):
            fake_vllm.checked("CompletionResponseChoice", choice | change)


def test_every_update_samples_from_its_own_adapter(train, server, out):
    run = train()
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4 for row in run.metrics)
    assert server.files_sent == {"adapter_config.json", "adapter_model.safetensors"}
    assert (server.most_adapters, list(server.loaded)) == (2, ["base"])
    assert not run.vllm_folder.exists()


def test_full_weights_are_reloaded(train):
    assert all(
        0 < row["logprob_gap"] < 1e-4 for row in train(lora_rank=0, learning_rate=1e-3).metrics
    )


def test_it_also_samples_ahead(train):
    rows = train(max_staleness=1).metrics
    assert [row["unscored"] for row in rows] == [0] * 3 and max(r["staleness"] for r in rows) == 1


def test_an_aborted_reply_is_sampled_again(train, server):
    server.aborts_left = 2
    (episode,) = train(updates=0).evaluation("before")
    assert (episode.ending, len(episode.steps[0].action_ids)) == (Ending.CUT_OFF, 6)


def test_a_server_that_only_aborts_stops_the_run(train, server):
    server.aborts_left = 99
    with pytest.raises(UserError, match="'abort'"):
        train()


def test_a_dead_server_stops_the_run(train, server, monkeypatch):
    monkeypatch.setattr("apprentice.models.services.PATIENCE", {"never answered": 0})
    server.faults.add("dead")
    with pytest.raises(StopRun, match=r"vllm_url failed: 500 .*EngineCore"):
        train(eval_limit=7)


def test_a_prompt_that_the_server_finds_too_long_is_no_outage(train, server):
    async def agent(policy, task):
        for text in ("short", "long " * 40):
            await policy.act([{"role": "user", "content": text}])

    server.longest_prompt = 60
    (episode,) = train(updates=0, env=None, agent=agent).evaluation("before")
    assert (episode.ending, episode.outcome) == (Ending.OUT_OF_CONTEXT, 0)


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        ("raw", {}, "before the temperature. Start it with --logprobs-mode processed_logprobs"),
        ("stale", {"learning_rate": 1e-3}, "did not change with ours.*--enable-lora"),
        ("stale", {"lora_rank": 0}, "does not hold our weights.*VLLM_SERVER_DEV_MODE"),
        ("no_lora", {}, "--max-lora-rank 8 .* VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ("busy_cache", {"lora_rank": 0}, "--no-enable-prefix-caching"),
    ],
)
def test_a_server_that_would_train_the_wrong_thing_is_refused(
    train, server, fault, changes, message
):
    server.faults.add(fault)
    with pytest.raises(UserError, match=message):
        train(**changes)


def test_another_model_is_refused(train, server, tmp_path):
    server.folder = tiny.save_model(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="differ from ours"):
        train()


def test_the_servers_context_limit_counts(train):
    with pytest.raises(UserError, match="512 tokens"):
        train(max_turn_tokens=500)


@pytest.mark.skipif("VLLM_URL" not in os.environ, reason="needs VLLM_URL and VLLM_MODEL")
def test_a_real_server(recipe, out):
    real = {"model": os.environ["VLLM_MODEL"], "vllm_url": os.environ["VLLM_URL"], "device": "auto"}
    rows = apprentice.train(
        recipe.with_settings(**real, lora_rank=8, learning_rate=1e-3), out
    ).metrics
    assert all(row["unscored"] == 0 and row["logprob_gap"] < 0.5 for row in rows)
