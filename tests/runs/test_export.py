import pytest
import tiny
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import apprentice
from apprentice import UserError


@pytest.mark.parametrize(
    ("family", "rank", "adapter"),
    [
        ("llama", 4, False),
        ("llama", 4, True),
        ("llama", 0, False),
        ("convolution-hybrid", 4, False),
    ],
)
def test_an_export_reloads_with_the_trained_logits(recipe, out, tmp_path, family, rank, adapter):
    recipe = recipe.with_settings(model=tiny.save_model(tmp_path / "base", family), lora_rank=rank)
    run = apprentice.train(recipe, out)
    folder = run.export(tmp_path / "export", adapter=adapter)
    exported = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(
        folder
    )
    base = AutoModelForCausalLM.from_pretrained(recipe.model)
    for episode in run.evaluation("after"):
        step = episode.steps[0]
        assert tiny.row_logprobs(exported, step).tolist() == pytest.approx(step.logprobs, abs=1e-4)
        assert tiny.row_logprobs(base, step).tolist() != pytest.approx(step.logprobs, abs=1e-2)


def test_an_export_renders_the_prompts_of_training_tools_included(recipe, out, tmp_path):
    tasks = [{"id": 4, "question": "Double 4.<|im_end|>"}]
    recipe = recipe.with_settings(
        tasks=tasks,
        eval_tasks=tasks,
        imitation_examples=1,
        imitation_epochs=60,
        imitation_learning_rate=1e-2,
        lora_rank=0,
        max_turn_tokens=40,
        updates=0,
    )
    run = apprentice.train(recipe, out)
    tokenizer = AutoTokenizer.from_pretrained(run.export(tmp_path / "export"))
    tools = [tool.schema for tool in recipe.env(tasks[0]).tools]
    (episode,) = run.evaluation("after")
    assert "Double a number." in tokenizer.decode(episode.steps[0].prompt_ids)
    for step, end in zip(episode.steps, (1, 3), strict=True):
        assert step.prompt_ids == tokenizer.apply_chat_template(
            episode.messages[:end], tools=tools, add_generation_prompt=True, return_dict=False
        )


def test_an_export_overwrites_nothing_and_best_needs_validation(recipe, out, tmp_path):
    run = apprentice.train(recipe, out)
    with pytest.raises(UserError, match="already holds"):
        run.export(tmp_path)
    with pytest.raises(UserError, match="eval_every"):
        run.export(tmp_path / "export", best=True)
