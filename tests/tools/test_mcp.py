import json
import socket
import subprocess
import sys
import threading

import advised
import psutil
import pytest
import scripted
import uvicorn
from clients import eventually
from starlette.responses import Response

import apprentice
from apprentice import InfrastructureError, ToolEnv, UserError
from apprentice.tools import MCPClient

pytest.importorskip("mcp")

SERVER = '''
import os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b + int(os.environ.get("BONUS", 0))

@server.tool()
def fail(badly: bool) -> str:
    if badly:
        os._exit(1)
    raise ValueError

server.run(*(["streamable-http"] if sys.argv[1:] else []), **{"port": int(p) for p in sys.argv[1:]})
'''
COMMAND = [sys.executable, "-c", SERVER]
ADD = '<call>add {"a": 2, "b": 3}'
ORDERS = """
import os
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("orders")

def crash(log: str) -> str:
    with open(log, "a") as file:
        file.write("x")
    os._exit(1)

server.tool("shop.order")(crash)
server.tool("shop.set", annotations=ToolAnnotations(idempotent_hint=True))(crash)
server.tool("shop.read", annotations=ToolAnnotations(read_only_hint=True))(crash)
server.tool("own pid")(lambda: os.getpid())
server.run()
"""


def play_call(client, name, **arguments):
    call = f"<call>{name} {json.dumps(arguments)}"
    return scripted.episode([call, "x"], env=env_of(client))


def env_of(client):
    return lambda _: ToolEnv("Add.", client.tools(), outcome=lambda answer: answer == "105")


def test_a_stdio_servers_tool_is_used_in_training(recipe, out, monkeypatch):
    def choose(prompt, seed):
        _, called, result = prompt.rpartition("Result: ")
        return result[:3] if called else (ADD, "guess")[seed % 2]

    advised.reply_with(monkeypatch, choose)
    with MCPClient(COMMAND, env={"BONUS": "100"}) as client:
        run = apprentice.train(recipe.with_settings(env=env_of(client), updates=1), out)
    assert {(e.outcome, e.uses_tools) for e in run.episodes()} == {(1, True), (0, False)}
    assert run.metrics[0]["grad_norm"] > 0
    assert "Add two numbers." in advised.prompt(next(run.episodes()).steps[0])


def test_mistakes_are_results_and_a_crash_is_an_outage_that_ends(monkeypatch):
    monkeypatch.setattr("apprentice.agents.calling.RETRY_DELAYS", ())
    with MCPClient(COMMAND) as client:
        env = env_of(client)
        assert (
            "cannot be reached" in scripted.episode(['<call>fail {"badly": true}'], env=env).error
        )
        played = scripted.episode(
            ['<call>add {"a": 2}', '<call>fail {"badly": false}', ADD, "x"], env=env
        )
        with pytest.raises(UserError, match="no tool 'sub', but add, fail"):
            client.tools("sub")
    missing, failed, added = scripted.results(played)
    assert "'b' is a required" in missing and failed.startswith("Error") and added == "5"
    assert played.steps[0].rewards == {"malformed": -0.1}


def test_a_call_that_lost_its_connection_is_sent_again_only_if_annotated_as_safe(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("apprentice.agents.calling.RETRY_DELAYS", (0,))
    with MCPClient([sys.executable, "-c", ORDERS]) as client:
        marks = {tool.name: tool.idempotent for tool in client.tools()}
        assert [tool.name for tool in client.tools() if tool.read_only] == ["shop.read"]
        for name, runs in (("shop.order", "x"), ("shop.set", "xx")):
            assert "cannot be reached" in play_call(client, name, log=str(tmp_path / name)).error
            assert (tmp_path / name).read_text() == runs
    assert marks == {"shop.order": False, "shop.set": True, "shop.read": True, "own_pid": False}


def test_a_connection_that_died_between_calls_is_renewed_for_any_tool():
    with MCPClient([sys.executable, "-c", ORDERS]) as client:
        (first,) = scripted.results(play_call(client, "own_pid"))
        psutil.Process(int(first)).kill()
        (second,) = scripted.results(play_call(client, "own_pid"))
    assert int(second) != int(first)


def test_a_busy_servers_refusal_is_an_outage_and_not_a_result():
    from mcp.server.mcpserver import MCPServer

    tools, statuses = MCPServer("sums"), []

    @tools.tool()
    def add(a: int, b: int) -> int:
        return a + b

    inner = tools.streamable_http_app()

    async def app(scope, receive, send):
        busy = statuses and scope.get("method") == "POST"
        await (Response(status_code=statuses.pop()) if busy else inner)(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None))
    threading.Thread(target=server.run, daemon=True).start()
    eventually(lambda: server.started)
    with MCPClient(
        f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/mcp"
    ) as client:
        env = ToolEnv("Add.", client.tools(), outcome=len)
        statuses.append(503)
        assert scripted.results(scripted.episode([ADD, "x"], env=lambda _: env)) == ["5"]
    server.should_exit = True
    assert not statuses


def test_a_server_over_http():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        try:
            return client.tools()
        except InfrastructureError:
            return False

    with (
        subprocess.Popen([*COMMAND, str(port)]) as server,
        MCPClient(f"http://127.0.0.1:{port}/mcp") as client,
    ):
        try:
            env = ToolEnv("Add.", eventually(is_up), outcome=len)
            assert scripted.results(scripted.episode([ADD, "x"], env=lambda _: env)) == ["5"]
        finally:
            server.kill()
        server.wait()
        assert "cannot be reached" in scripted.episode([ADD, "x"], env=lambda _: env).error


def test_a_results_blocks_are_shown_a_line_each_and_an_image_by_its_name():
    code = """
from mcp.server.mcpserver import MCPServer
from mcp.types import *

server = MCPServer("blocks")

@server.tool(structured_output=False)
def blocks():
    return [
        TextContent(text="one "),
        ImageContent(data="AAAA", mime_type="image/png"),
        EmbeddedResource(resource=TextResourceContents(uri="note://a", text="two")),
        EmbeddedResource(resource=BlobResourceContents(uri="note://b", blob="AAAA")),
        ResourceLink(name="c", uri="note://c"),
    ]

server.run()
"""
    with MCPClient([sys.executable, "-c", code]) as client:
        shown = scripted.results(play_call(client, "blocks"))
    assert shown == ["one \n[image]\ntwo\n[resource]\nnote://c"]
