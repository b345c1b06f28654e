"""No key reaches the model or the run's settings, and no task is changed in silence."""

import json

import pytest
import scripted
from pydantic import SecretStr, create_model

from apprentice import Recipe, Tool, ToolEnv
from apprentice.core.redaction import known_secrets, redacted, redacted_error

KEY = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"


def prompts(prompt, result="", description="Look.", argument=""):
    def look(text: str) -> str:
        return result

    look.__doc__ = description
    played = scripted.episode(
        [f'<call>look {{"text": "{argument}"}}', "done"],
        env=lambda _: ToolEnv(prompt, [Tool(look)], outcome=len),
    )
    assert played.error is None
    return scripted.CHAT.template.decode(played.steps[-1].prompt_ids) + str(played.messages)


@pytest.mark.parametrize("value", ["12345678", "2024-06-01", "not-needed", "postgres"])
def test_a_task_that_holds_a_guessable_password_is_not_rewritten(monkeypatch, value):
    monkeypatch.setenv("DB_PASSWORD", value)
    monkeypatch.setenv("OTHER_PASSWORD", f"postgres://me:{value}@localhost/db")
    shown = prompts(f"What is {value} + 1?", result=f"You said {value}.")
    assert f"What is {value} + 1?" in shown and "[redacted]" not in shown
    assert redacted(f"Is it {value}?", known_secrets({})) == f"Is it {value}?"


def test_a_guessable_password_is_hidden_where_only_a_tool_or_an_error_gives_it(monkeypatch, caplog):
    monkeypatch.setenv("DB_PASSWORD", "12345678")
    assert "12345678" not in prompts("Go.", result="DB_PASSWORD is 12345678")
    assert caplog.text.count("holds the value of DB_PASSWORD") == 1
    assert "Result: 12345678" in prompts("Go.", result="12345678", argument="12345678")
    assert redacted_error("login 12345678", known_secrets({})) == "login [redacted]"


CALL = {"function": {"name": "look", "arguments": {"text": KEY}}}
GO = {"role": "user", "content": "Go."}


@pytest.mark.parametrize(
    "place",
    [
        {"prompt": f"Use {KEY}."},
        {"prompt": [GO | {"content": [{"type": "text", "text": t} for t in ("Use", KEY)]}]},
        {"prompt": [GO, {"role": "assistant", "content": KEY}, GO]},
        {"prompt": [GO, {"role": "assistant", "tool_calls": [CALL]}, GO]},
        {"prompt": "Go.", "description": f"Looks, with the key {KEY}."},
        {"prompt": "Go.", "result": KEY},
    ],
)
def test_a_key_is_hidden_wherever_it_stands_and_that_is_said_once(monkeypatch, caplog, place):
    monkeypatch.setenv("SERPER_KEY", KEY)
    shown = prompts(**place)
    assert KEY not in shown and "[redacted]" in shown and KEY not in caplog.text
    assert caplog.text.count("task 0 holds the value of SERPER_KEY") == 1


def test_a_password_is_hidden_as_json_and_as_a_url_spell_it(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", 'a1"b2\\c3 d4@e5')
    spelt = json.dumps('a1"b2\\c3 d4@e5') + " a1%22b2%5Cc3%20d4%40e5"
    assert 'Result: "[redacted]" [redacted]<' in prompts("Go.", result=spelt)


def test_the_working_folder_is_no_password(monkeypatch):
    monkeypatch.setenv("PWD", "/home/ann/project1")
    assert "/home/ann/project1" not in known_secrets({})


def is_stored(name, value):
    kind = create_model("Own", __base__=Recipe, **{name: (type(value), value)})
    return name in kind(model="unused", tasks=[{}], env=ToolEnv).plain_settings()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("db_password", "correcthorsebattery"),
        ("db_password", "open sesame"),
        ("db_password", "abc"),
        ("db_password", 12345678),
        ("smtp_pass", "hunter2hunter2"),
        ("smtp_pass", "Tr0ub4dor&3"),
        ("db_pass", "correcthorse"),
        ("pwd", "hunter2hunter2"),
        ("database", "Server=x;Uid=a;Pwd=hunter2hunter2;"),
        ("database", "Server=x; Password=abc"),
        ("storage", "AccountName=a;AccountKey=bWU6cGFzcw==;"),
        ("search", "https://example.com/?api-key=abc123def456ghi789jk"),
        ("search", f"https://example.com/?q=1&client_secret={KEY}"),
        ("serper_key", KEY),
        ("serperKey", KEY),
        ("tavily_key", "tvly-abcdefgh-ijklmnop"),
        ("slack_token", "xoxb-1234-5678-abcd"),
        ("api_key_2", KEY),
        ("api_keys", [KEY]),
        ("credentials", {"search": KEY}),
        ("headers", {"Authorization": "Basic bWU6cGFzcw=="}),
        ("database", "host=localhost password=swordfish"),
        ("anything", SecretStr("x")),
    ],
)
def test_a_setting_that_holds_a_secret_is_not_stored(name, value):
    assert not is_stored(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop_token", "</answer>"),
        ("stop_token", "END-OF-TURN-2"),
        ("done_token", "END_OF_TURN"),
        ("sort_key", "created_at"),
        ("sort_key", "sha256digest"),
        ("shard_key", "customer-name"),
        ("s3_key", "data/2024/train_v2.jsonl"),
        ("max_tokens", 12345678),
        ("first_pass", "beam_search"),
        ("first_pass", True),
        ("second_pass", "greedy"),
        ("min_pass", 3),
        ("passes", "forward"),
        ("bypass", "everything"),
        ("password_file", "/run/secrets/db1a"),
        ("auth_region", "us-east-1a"),
        ("judge_api_key", "none"),
        ("revision", KEY),
    ],
)
def test_an_ordinary_setting_is_stored(name, value):
    assert is_stored(name, value)
