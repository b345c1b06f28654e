"""Writes settings.md from the declarations of the settings. `make docs` runs it."""

from pathlib import Path

from apprentice import Recipe
from apprentice.cli.settings import default, groups, meaning
from apprentice.settings.declaration import Mark, marked

PAGE = Path(__file__).with_name("settings.md")

INTRODUCTION = """\
<!-- Written by `make docs` from src/apprentice/settings/ and recipe/recipe.py. Edit those. -->

# Settings

A setting is one choice about a run, such as the model or the number of updates. Give it in the
recipe, as in `Recipe(updates=20, ...)`, or on the command line, which wins over the recipe:

```sh
apprentice train quickstart --out runs/short --set updates=20 --set algorithm=grpo
apprentice settings            # this list, in the terminal
apprentice settings timeout    # only what matches a name, a group or a word
```

Most runs need only `model`, `tasks` and `env`. [Concepts](concepts.md) explains the terms on this
page, and [Recipes](recipes.md) shows how to add settings of your own.

Settings are checked before any work begins. If you change one that would have no effect, you get a
warning or an error. The tables say "no effect if" for a warning, and "refused" or "only for" for an
error. An `advantage` function of your own may use the settings for advantages with any algorithm.

`--set` reads a value as the setting's type:

| To give | Write |
|---|---|
| No value, or an empty list | `--set eval_limit=none` |
| A list | `--set role_adapters=critic,planner` |
| A list or a dictionary, as JSON | `--set 'advice_cost_range=[0.1, 0.5]'` |
| Text, which stays as it is typed | `--set question_field=prompt` |

In the tables:

- **†** marks a setting that may change when a stopped [run](runs.md) is resumed. These say how far
  a run goes and by what means, not what it learns.
- A default of `none` means that the setting is not set. Its meaning says what happens then.
- **Also read by** says whether `apprentice eval` and `apprentice serve` use the setting. Where it
  is empty, only training does.
"""


def row(name: str) -> str:
    dagger = " †" if name in marked(Recipe, Mark.FREE) else ""
    value = default(name) if default(name) == "required" else f"`{default(name)}`"
    commands = {"eval": Mark.EVALUATED, "serve": Mark.SERVED}
    readers = ", ".join(word for word, mark in commands.items() if name in marked(Recipe, mark))
    return f"| `{name}`{dagger} | {value} | {meaning(name)} | {readers} |"


def page() -> str:
    lines = [INTRODUCTION]
    for title, introduction, names in groups():
        lines += [f"## {title}", "", introduction, ""]
        lines += ["| Setting | Default | Meaning | Also read by |", "|---|---|---|---|"]
        lines += [*map(row, names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
