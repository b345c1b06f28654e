import pytest
import scripted
import tiny
from fake_openai import reply, serving

from apprentice import InfrastructureError
from apprentice.advice import OpenAIExpert, Question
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
    prompt = tokenizer.decode(local._prompt([{"role": "user", "content": "q"}])[0])
    assert prompt.endswith("</think>\n\n")
