"""A stand-in for vLLM's server, on plain Transformers and PEFT.

Every request and response goes through `vllm_schemas`. If vLLM's wheel is in `.venv/vllm`, as
`.ci/run` leaves it, they also go through the schemas in its source.
"""

import ast
import sys
import typing
import zipfile
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import pydantic
import torch
import vllm_schemas
from peft import PeftModel
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route
from transformers import AutoModelForCausalLM

from apprentice.server.hosting import Server

WHEEL = next((Path(sys.prefix) / "vllm").glob("vllm-*.whl"), None)
FILES = ("serve/engine/protocol.py", "serve/lora/protocol.py", "openai/completion/protocol.py")
USED = """UsageInfo ModelCard ErrorInfo ErrorResponse LoadLoRAAdapterRequest CompletionRequest
UnloadLoRAAdapterRequest CompletionLogProbs CompletionResponseChoice CompletionResponse""".split()


class Names(dict):
    def __missing__(self, name):  # types of fields that we never use
        return __builtins__.get(name, typing.Any)


def field_of(*default, **options):
    return pydantic.Field(*default, **{k: v for k, v in options.items() if v is not typing.Any})


@cache
def schemas():
    class Strict(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(extra="forbid")

    names = Names(vars(typing), Field=field_of, _INT64_MIN=-(2**63), _INT64_MAX=2**63 - 1)
    with zipfile.ZipFile(WHEEL) as wheel:
        trees = [ast.parse(wheel.read(f"vllm/entrypoints/{file}")) for file in FILES]
    classes = {n.name: n for tree in trees for n in tree.body if isinstance(n, ast.ClassDef)}

    def field(node):
        try:
            kind = eval(ast.unparse(node.annotation), {}, names)
        except (TypeError, AttributeError):
            kind = typing.Any
        if node.value is None:
            return kind, ...
        return kind, None if "factory" in ast.unparse(node.value) else eval(
            ast.unparse(node.value), {}, names
        )

    for name in USED:
        fields = [node for node in classes[name].body if isinstance(node, ast.AnnAssign)]
        fields = {n.target.id: field(n) for n in fields if not n.target.id.startswith("_")}
        names[name] = pydantic.create_model(name, __base__=Strict, **fields)
    return names


def checked(schema, value):
    getattr(vllm_schemas, schema).model_validate(value)
    if WHEEL:
        schemas()[schema].model_validate(value, strict=True)
    return value


def refusal(status, message):
    error = {"error": {"message": message, "type": "Error", "code": status}}
    return JSONResponse(checked("ErrorResponse", error), status)


class FakeVllm:
    def __init__(self, folder):
        self.folder, self.loaded = folder, {"base": self.load(folder)}
        self.faults, self.files_sent, self.most_adapters = set(), set(), 0
        self.aborts_left, self.longest_prompt = 0, 512

    def load(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder).eval()

    @contextmanager
    def running(self):
        async def handle(request):
            name = request.url.path.rpartition("/")[2]
            result = getattr(self, name)(await request.json() if await request.body() else None)
            return JSONResponse(result) if isinstance(result, dict) else result

        with closing(Server()) as server:
            server.start(Starlette(routes=[Route("/{path:path}", handle, methods=["GET", "POST"])]))
            yield server.url

    def models(self, _):
        cards = [
            {"id": n, "parent": None if n == "base" else "base", "max_model_len": 512}
            for n in reversed(self.loaded)
        ]
        return {"data": [checked("ModelCard", card) for card in cards]}

    def load_lora_adapter(self, body):
        if "no_lora" in self.faults:
            return JSONResponse({"detail": "Not Found"}, 404)
        name, path = checked("LoadLoRAAdapterRequest", body)["lora_name"], body["lora_path"]
        assert name not in self.loaded
        self.files_sent |= {file.name for file in Path(path).iterdir()}
        if "stale" in self.faults and len(self.loaded) > 1:
            self.loaded[name] = [*self.loaded.values()][-1]
        else:
            self.loaded[name] = PeftModel.from_pretrained(self.load(self.folder), path)
        self.most_adapters = max(self.most_adapters, len(self.loaded) - 1)
        return PlainTextResponse("Success")

    def unload_lora_adapter(self, body):
        if self.loaded.pop(checked("UnloadLoRAAdapterRequest", body)["lora_name"], None):
            return PlainTextResponse("Success")
        return refusal(404, "no such adapter")

    def collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        if "stale" not in self.faults:
            self.loaded["base"] = self.load(body["kwargs"]["weights_path"])
        return {"results": [None]}

    def reset_prefix_cache(self, _):
        return {"success": "busy_cache" not in self.faults}

    def pause(self, _):
        return {}

    resume = pause

    @torch.no_grad()
    def completions(self, body):
        if checked("CompletionRequest", body)["model"] not in self.loaded:
            return refusal(404, "no such model")
        if not body.get("ignore_eos"):  # which only the check of the weights asks for
            if len(body["prompt"]) > self.longest_prompt:
                return refusal(400, "This model's maximum context length is 512 tokens.")
            if "dead" in self.faults:
                return refusal(500, "EngineCore encountered an issue.")
        ids, logprobs, reason = [], [], "length"
        random, temperature = torch.Generator().manual_seed(body["seed"]), body["temperature"]
        while len(ids) < body["max_tokens"] and reason == "length":
            logits = self.loaded[body["model"]](torch.tensor([body["prompt"] + ids])).logits[0, -1]
            processed = (logits / (temperature or 1)).log_softmax(-1)
            noise = -torch.empty_like(logits).exponential_(generator=random).log()
            ids.append(int((processed + noise * bool(temperature)).argmax()))
            logprobs.append(
                float((logits.log_softmax(-1) if "raw" in self.faults else processed)[ids[-1]])
            )
            reason = "stop" if ids[-1] in body["stop_token_ids"] else reason
        if self.aborts_left and not body.get("ignore_eos"):
            self.aborts_left -= 1
            ids, logprobs, reason = ids[:1], logprobs[:1], "abort"
        choice = {"index": 0, "text": "", "finish_reason": reason}
        choice["token_ids"] = ids if body.get("return_token_ids") else None
        choice["logprobs"] = {"token_logprobs": logprobs} if body.get("logprobs") == 0 else None
        return checked(
            "CompletionResponse", {"model": body["model"], "choices": [choice], "usage": {}}
        )
