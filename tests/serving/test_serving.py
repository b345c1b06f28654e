import asyncio
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import StringIO
from urllib.parse import urlsplit

import advised
import openai
import pytest
import torch
from clients import ask, content, eventually, questions, send, served, user
from scripted import CHAT
from transformers import AutoModelForCausalLM, AutoTokenizer

import apprentice
from apprentice import UserError
from apprentice.chat.steering import Steering
from apprentice.server.hosting import Server
from apprentice.training.sources.demonstrations import _from_conversation


@pytest.fixture
def run(recipe, out):
    return apprentice.train(recipe.with_settings(updates=1, eval_limit=4), out)


def client_of(url, kind=openai.OpenAI):
    return kind(base_url=f"{url}/v1", api_key="none")


def test_64_clients_each_get_what_the_exported_model_says(run, tmp_path):
    folder = run.export(tmp_path / "exported")
    plain, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )

    def expected(number):
        inputs = tokenizer.apply_chat_template(
            user(f"{number**5}"), add_generation_prompt=True, return_tensors="pt"
        )
        ids = plain.generate(
            **inputs, max_new_tokens=8, do_sample=False, eos_token_id=tokenizer.eos_token_id
        )
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]).removesuffix(
            tokenizer.eos_token
        )

    async def one(client, number):
        options = {"model": "run", "messages": user(f"{number**5}"), "max_tokens": 8}
        if number % 2:
            return (await client.chat.completions.create(**options)).choices[0].message.content
        chunks = await client.chat.completions.create(**options, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def together(url):
        async with client_of(url, openai.AsyncOpenAI) as client:
            assert [model.id async for model in client.models.list()] == ["run", "run-agent"]
            return await asyncio.gather(*(one(client, number) for number in range(64)))

    with served(run) as (url, _), ThreadPoolExecutor(1) as pool:
        replies = pool.submit(asyncio.run, together(url)).result()
    with torch.no_grad():
        assert replies == [expected(number) for number in range(64)]
    assert len(set(replies)) > 32


@pytest.mark.parametrize(
    "options",
    [{}, {"stop": ["a", "zz"]}, {"tools": [{"type": "function", "function": {"name": "f"}}]}],
)
def test_a_stream_comes_in_pieces_that_add_up_to_the_whole_reply(run, options):
    with served(run) as (url, _):
        create, pieces = client_of(url).chat.completions.create, []
        for seed in range(5):
            asked = {
                "model": "run",
                "messages": user("q"),
                "max_tokens": 60,
                "seed": seed,
                "temperature": 1,
                **options,
            }
            pieces.append([c.choices[0].delta.content or "" for c in create(**asked, stream=True)])
            assert "".join(pieces[-1]) == create(**asked).choices[0].message.content
    assert max(map(len, pieces)) > 10 and len(set(map("".join, pieces))) == 5


def test_a_long_stream_is_not_read_whole_at_every_token(run, monkeypatch):
    read, settled = [], Steering.settled_text
    monkeypatch.setattr(Steering, "settled_text", lambda *a: read.append(len(a[3])) or settled(*a))
    with served(run) as (url, service):
        service.player.backend.sampler.stop_ids = ()
        create = partial(client_of(url).chat.completions.create, model="run", max_tokens=900)
        whole = create(messages=user("q")).choices[0].message.content
        pieces = [c.choices[0].delta.content or "" for c in create(messages=user("q"), stream=True)]
    assert "".join(pieces) == whole
    assert read[:100] == [*range(1, 101)] and read[-1] > 890 and len(read) < 600


def test_a_small_top_p_leaves_only_the_likeliest_token(run):
    with served(run) as (url, _):
        narrow, greedy, wide = (
            content(ask(url, "q", "run", temperature=t, top_p=p))
            for t, p in ((1, 1e-6), (0, 1), (1, 1))
        )
    assert narrow == greedy != wide


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_work(run, stream):
    with served(run) as (url, service):
        sampler = service.player.backend.sampler
        sampler.stop_ids = ()
        body = json.dumps(
            {"model": "run", "messages": user("q"), "max_tokens": 2000, "stream": stream}
        )
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
            head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost"
            connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            (request,) = eventually(lambda: sampler._active)
        eventually(lambda: not sampler._active)
        assert request.result.cancelled() and request.tokens_left


def test_the_agent_uses_its_tools_and_the_callers_history(run, monkeypatch):
    def choose(prompt, _):
        assert prompt.index("Be brief.") < prompt.index("earlier turn") < prompt.index("Double 21")
        result = prompt.rpartition("Result: ")
        return result[2][:2] if result[1] else '<call>double {"number": 21}'

    advised.reply_with(monkeypatch, choose)
    earlier = [
        {"role": "system", "content": "Be brief."},
        *user("earlier turn"),
        {"role": "assistant", "content": "Yes."},
    ]
    with served(run) as (url, _):
        assert content(ask(url, "", messages=earlier + user("Double 21"))) == "42"


def test_a_field_that_only_a_tool_misses_is_named(model_folder, out, monkeypatch, tmp_path):
    advised.reply_with(
        monkeypatch,
        lambda prompt, _: (
            "done" if "Result" in prompt else '<call>lookup {"name": "Al", "field": "city"}'
        ),
    )
    recipe = apprentice.load_recipe("quickstart")
    run = apprentice.train(
        recipe.with_settings(model=model_folder, updates=0, imitation_examples=0, eval_limit=1), out
    )
    with served(run) as (url, _):
        assert content(ask(url, "Where is Al?")) == "done"
    with served(run, task_from_question=None) as (url, _):
        status, body = ask(url, "Where is Al?")
        assert status == 400 and "'records'" in body["error"]["message"]
        assert content(ask(url, "Where is Al?", task={"records": {}})) == "done"


def test_bad_requests_get_their_cause(run):
    with served(run) as (url, _):
        chat = f"{url}/v1/chat/completions"
        for (status, body), expected, cause in [
            (ask(url, "q", "gpt"), 404, "no model 'gpt'"),
            (ask(url, "q", "run", presence_penalty=1), 400, "presence_penalty"),
            (ask(url, "q" * 3000, "run"), 400, "too long"),
            (ask(url, "q" * 3000), 400, "first prompt takes"),
            (ask(url, "\ud800", "run"), 400, "Invalid JSON"),
            (ask(url, "q", stop="x"), 400, "stop is not supported"),
            (send(chat, b"[" * 100_000), 400, "Invalid JSON"),
            (send(chat, b" " * (4 * 2**20 + 1)), 413, "4 MB"),
            (send(f"{url}/v1/feedback", {"id": "x", "score": 1}), 404, "No reply"),
        ]:
            assert status == expected and cause in body["error"]["message"]


def test_foreign_pages_are_refused_and_a_key_guards_every_route(run, monkeypatch):
    with served(run) as (url, _):
        for headers in (
            {"Host": "evil.example"},
            {"Origin": "http://evil.example"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            assert send(f"{url}/v1/models", headers=headers)[0] == 403
            assert send(f"{url}/api/questions/1", {"answer": "x"}, headers)[0] == 403
    with pytest.raises(UserError, match="APPRENTICE_API_KEY"):
        Server("0.0.0.0")
    monkeypatch.setenv("APPRENTICE_API_KEY", "opensesame")
    with served(run) as (url, _):
        for path in ("", "pages/inbox.js", "v1/models", "api/questions", "nowhere"):
            assert send(f"{url}/{path}", headers={"Authorization": "Bearer wrong"})[0] == 401
        for given in ("Bearer opensesame", "Basic bWU6b3BlbnNlc2FtZQ=="):
            assert send(f"{url}/v1/models", headers={"Authorization": given})[0] == 200


def test_questions_and_memory_survive_restarts(helper, command):
    with served(helper) as (url, service):
        with pytest.raises(openai.APITimeoutError):
            client_of(url).with_options(timeout=1, max_retries=1).chat.completions.create(
                model="run-agent", messages=user("red hat"), user="ann"
            )
        eventually(lambda: [question["waiting"] for question in questions(url)] == [0])
        assert "Another process is serving" in command("chat", helper.path)[2]
    with served(helper) as (url, service):
        (question,) = questions(url)
        assert send(f"{url}/api/questions/{question['id']}", {"answer": "attic"})[0] == 200
        assert send(f"{url}/api/questions/{question['id']}", {"answer": "again"})[0] == 404
        eventually(lambda: not service.journal.unlearned())
        assert command("memory", "delete", helper.served_memory_file, 1)[0] == 1
    assert (
        "lesson (user:ann) red hat lesson attic"
        in command("memory", "list", helper.served_memory_file)[1]
    )
    with served(helper) as (url, _):
        assert content(ask(url, "the red hat", user="ann")) == "I recall attic"


def test_edits_to_a_runs_memory_reach_the_served_one(helper, command):
    with served(helper):
        pass
    command("memory", "add", helper.path, "red hat", "attic")
    assert "attic" in command("memory", "list", helper.served_memory_file)[1]
    command("memory", "delete", helper.path, 1)
    assert command("memory", "list", helper.served_memory_file)[1] == ""


def test_feedback_becomes_tasks_and_demonstrations_that_train(run, recipe, command, tmp_path):
    with served(run) as (url, _):
        replies = [ask(url, f"Double {n}.") for n in range(4)]
        for (_, reply), feedback in zip(
            replies, [{"score": 1}, {"answer": "2"}, {"score": 0}], strict=False
        ):
            assert send(f"{url}/v1/feedback", {"id": reply["id"], **feedback})[0] == 200
    assert "Of 4 served replies, 2 became tasks and 2" in command("harvest", run.path, "next")[1]
    tasks = [json.loads(line) for line in (tmp_path / "next/tasks.jsonl").open()]
    assert [(t["question"], t["answer"]) for t in tasks] == [
        ("Double 0.", content(replies[0])),
        ("Double 1.", "2"),
    ]
    files = {name: tmp_path / f"next/{name}.jsonl" for name in ("tasks", "demonstrations")}
    again = recipe.with_settings(**files, demonstrator=None, imitation_examples=None, updates=1)
    assert "untrained" in apprentice.train(again, tmp_path / "again").summary
    assert "already exists" in command("harvest", run.path, "next")[2]


def test_earlier_turns_are_neither_imitated_nor_cut_from_their_task(run, command, tmp_path):
    history = [*user("France?"), {"role": "assistant", "content": "Lyon"}, *user("No. Italy?")]
    with served(run) as (url, _):
        for model in ("run", "run-agent"):
            reply = ask(url, "", model, messages=history)[1]
            send(f"{url}/v1/feedback", {"id": reply["id"], "answer": "Rome"})
    assert "0 became tasks and 2" in command("harvest", run.path, "next")[1]
    for line in (tmp_path / "next/demonstrations.jsonl").open():
        steps = _from_conversation(json.loads(line), CHAT, 999)
        assert [CHAT.template.decode(step.action_ids[:-1]) for step in steps] == ["Rome"]


def test_in_a_chat_the_user_is_the_expert(helper, command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", StringIO("red hat\nattic\n/new\nthe red hat\n"))
    code, said, asked = command("chat", helper.path)
    assert (code, said) == (0, "attic\nI recall attic\n") and "asks for advice" in asked


def test_eval_compares_a_run_with_the_same_model_as_a_hosted_one(run, command, monkeypatch):
    serve = [sys.executable, "-m", "apprentice", "serve", run.path, "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            monkeypatch.setenv("OPENAI_BASE_URL", server.stdout.readline().split()[-1])
            scores = json.loads(command("eval", run.path, "openai:run", "--k", 3, "--json")[1])
            table = command("eval", run.path, "openai:run")[1]
            code, _, error = command("eval", run.path, "--set", "eval_limit=1", "openai:absent")
        finally:
            server.terminate()
    ours, hosted = scores.values()
    assert ours["outcome"] == hosted["outcome"] > 0 and hosted["difference"]["n"] == 4
    for score in (ours, hosted):  # pass@k comes first if a sample happens to reach 1
        assert list(score["metrics"])[-3:] == ["best@1", "best@2", "best@3"]
    assert "Gain of" in table and code == 1 and "no model 'absent'" in error
    assert server.returncode == 0
