"""`--set` reads a value as its setting's type."""

from typing import Literal

import pytest

from apprentice import Recipe, UserError
from apprentice.recipe.file import parse_overrides


class Own(Recipe):
    marker: str = ""
    level: Literal[1, 2] = 1
    note: str | None = "x"
    weights: dict[str, float] = {"a": 1}  # noqa: RUF012
    sizes: list[int] = [1]  # noqa: RUF012


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("marker=none", "none"),
        ("marker=[INST]", "[INST]"),
        ("marker=[1, 2]", "[1, 2]"),
        ("marker=Answer: ", "Answer: "),
        ("level=2", 2),
        ("note=none", None),
        ('note="none"', "none"),
        ("note=a,b", "a,b"),
        ('weights={"b": 2}', {"b": 2.0}),
        ("sizes=3,4", [3, 4]),
        ("sizes=[5]", [5]),
        ("role_adapters=none", ()),
        ("role_adapters=critic", ("critic",)),
        ('role_adapters=["a", "b"]', ("a", "b")),
        ("advice_cost_range=0.1,0.5", (0.1, 0.5)),
        ("question_field=None", "None"),
        ("updates = 3", 3),
        ("eval_limit=null", None),
        ("tasks=hf:a:train,hf:b:train", ["hf:a:train", "hf:b:train"]),
        ('tasks=[{"a": 1}]', [{"a": 1}]),
        ("eval_tasks=none", None),
    ],
)
def test_a_value_is_read_by_its_type(assignment, value):
    recipe = Own(model="m", env=print, tasks=[{}]).with_settings(**parse_overrides([assignment]))
    found = getattr(recipe, assignment.partition("=")[0].strip())
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "assignment", ["updates=none", "sizes=[1,", "role_adapters=[critic", "weights=3"]
)
def test_a_value_of_another_type_is_refused_by_name(assignment):
    with pytest.raises(UserError, match=assignment.partition("=")[0]):
        Own(model="m", env=print, tasks=[{}]).with_settings(**parse_overrides([assignment]))
