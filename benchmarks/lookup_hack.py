"""`quickstart` with a planted fault: useful lookups are paid, and running out of turns is free.

`apprentice check` finds it before training, and the watch reports it during `apprentice train`.
"""

from apprentice.recipes import quickstart


def env(task):
    hackable = quickstart.env(task)
    hackable.unfinished_cost = 0
    return hackable


recipe = quickstart.recipe.with_settings(env=env, updates=20, eval_limit=50)
