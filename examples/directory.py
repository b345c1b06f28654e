"""The `quickstart` world, for the examples: its lookup, and its rewards."""

from apprentice.recipes import quickstart
from apprentice.rewards import exact_match

TURNS = 4


def lookup_for(endpoint, task):
    unpaid = list(task["lookups"])

    def lookup(name: str, field: str) -> str:
        """Read a person's boss, city or team."""
        if [name, field] in unpaid:
            unpaid.remove([name, field])
            endpoint.reward(0.2)
        if name not in task["records"]:
            return "no such person"
        return task["records"][name].get(field, "no such field")

    return lookup


def grade(endpoint, task, answer):
    """Without a cost for never answering, an agent that is paid for lookups learns only those."""
    if answer is None:
        endpoint.reward(-0.5, "unfinished")
    return exact_match(answer or "", task["answer"])


def recipe_for(agent):
    return quickstart.recipe.with_settings(env=None, agent=agent, max_turns=TURNS)
