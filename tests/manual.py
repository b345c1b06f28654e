"""The manual's pages as blocks, and a reader who follows them on a tiny model.

What a page asks of its reader is read from its own words:

- A block after "... as `NAME`:" is saved under that name.
- A Python block with an import is a program. It is run, and if it defines `recipe`, that is
  trained. What it prints must equal a block that follows it after "It prints:".
- A Python block without an import is a fragment, and is only compiled. But one that begins
  `recipe = recipe.with_settings(` is added to the page's last recipe, if any, and is trained.
- In a `console` block, each line that begins with "$ " is run. An `sh` block is not run.
"""

import ast
import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import apprentice
from apprentice import cli

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESS = re.compile(r"http://127\.0\.0\.1:\d+")
INSTALLED = {"Sandbox": shutil.which("bwrap"), "MCPServer": find_spec("mcp")}
INSTALLED["MCPClient"] = INSTALLED["MCPServer"]
TINY_RUN = {"updates": 1, "tasks_per_update": 2, "group_size": 2, "eval_limit": 2, "device": "cpu"}


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    introduction: str
    """The paragraph just before it."""

    @property
    def file(self):
        named = re.search(r"\bas\s`([\w./-]+)`:\Z", self.introduction)
        return named and named[1]

    @property
    def is_program(self):
        return any(isinstance(line, ast.Import | ast.ImportFrom) for line in self._statements)

    @property
    def defines_recipe(self):
        assignments = (line for line in self._statements if isinstance(line, ast.Assign))
        return any(ast.unparse(line.targets[0]) == "recipe" for line in assignments)

    @property
    def commands(self):
        """Each command, with the output that the page shows for it."""
        parts = re.split(r"^\$ ", self.text, flags=re.MULTILINE)[1:]
        return [part.split("\n", 1) for part in parts] if self.language == "console" else []

    @property
    def _statements(self):
        return ast.parse(self.text).body if self.language == "python" else []


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page):
    found = tokens(page)
    return [
        Block(token.info, token.content, found[i - 2].content * (found[i - 1].tag == "p"))
        for i, token in enumerate(found)
        if token.type == "fence"
    ]


def links(page):
    parts = (part for token in tokens(page) for part in token.children or [])
    return [target for part in parts if (target := part.attrGet("href") or part.attrGet("src"))]


def anchors(page):
    """As GitHub derives them from the headings."""
    found = tokens(page)
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


class Reader(ExitStack):
    """Works in `folder`. Closing it stops the servers that it has started."""

    def __init__(self, folder, model, encoder):
        super().__init__()
        self.folder, self.encoder = folder, encoder
        self.printed = {}
        """By command."""
        self.runs, self.not_installed = [], []
        self._swaps, self._train = {MODEL: model}, apprentice.train
        self._patch = self.enter_context(pytest.MonkeyPatch.context())
        self._patch.chdir(folder)
        self._patch.syspath_prepend(folder)
        self._patch.setattr(apprentice, "train", self._train_briefly)
        self.callback(self._forget_modules)

    def follow(self, page):
        found, last_recipe, printed = blocks(page), "", None
        typed = {word for block in found for line, _ in block.commands for word in line.split()}
        for number, block in enumerate(found):
            file, text = block.file or f"block_{number}.py", block.text
            extends = bool(last_recipe) and text.startswith("recipe = recipe.with_settings(")
            if extends or (block.is_program and block.defines_recipe):
                text = last_recipe = last_recipe * extends + text
            if block.file or block.is_program or extends:
                self._save(file, text)
            if block.introduction == "It prints:":
                assert printed in (block.text, NotImplemented), f"It printed:\n{printed}"
            printed = None
            if missing := [name for name, there in INSTALLED.items() if not there and name in text]:
                self.not_installed, printed = self.not_installed + missing, NotImplemented
            elif (block.is_program or extends) and file not in typed:
                printed = self._run_program(file, block.defines_recipe)
            for command, shown in block.commands:
                self.printed[command] = self._run_command(shlex.split(command), shown)

    def _save(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        for written, real in self._swaps.items():
            text = text.replace(written, real)
        (self.folder / name).write_text(text, encoding="utf-8")

    def _run_program(self, file, is_recipe):
        with redirect_stdout(io.StringIO()) as output:
            if is_recipe:
                apprentice.train(apprentice.load_recipe(file), f"runs/{Path(file).stem}")
            else:
                runpy.run_path(file)
        return output.getvalue()

    def _run_command(self, words, shown):
        if words[0] == "python":
            return self._run_program(words[1], is_recipe=False)
        assert words[0] == "apprentice"
        if address := ADDRESS.search(shown):
            return self._start_server(words[1:], shown, address[0])
        self._patch.setattr(sys, "argv", words)
        with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as stopped:
            cli.main()
        assert stopped.value.code == ("Fault:" in shown), f"{words}:\n{output.getvalue()}"
        return output.getvalue()

    def _start_server(self, arguments, shown, address):
        command = [sys.executable, "-m", "apprentice", *arguments, "--port", "0"]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(server.terminate)
        line = server.stdout.readline()
        assert ADDRESS.sub(address, line) == shown
        self._swaps[address] = ADDRESS.search(line)[0]
        return line

    def _train_briefly(self, recipe, out):
        changes = TINY_RUN | {"model": self._swaps[MODEL]}
        changes |= {"imitation_examples": 2} if recipe.imitates else {}
        changes |= {"memory_encoder": self.encoder} if recipe.memory else {}
        changes |= {"max_turn_tokens": min(recipe.max_turn_tokens, 6)}
        run = self._train(recipe.with_settings(**changes), out)
        (update,) = run.metrics
        assert (update["unscored"], update["failed"], run.summary["after"]["unscored"]) == (0, 0, 0)
        self.runs.append(run)
        return run

    def _forget_modules(self):
        """Another page has its own copy of each."""
        for file in self.folder.glob("*.py"):
            if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
                del sys.modules[file.stem]
