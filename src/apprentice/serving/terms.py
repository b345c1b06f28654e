"""The cost and the budget at which a served agent asks. An operator can change them as it runs."""

from typing import Any

from pydantic import BaseModel

from apprentice.advice.ability import Advising
from apprentice.advice.briefing import Briefing
from apprentice.advice.confidence.budget import Budget
from apprentice.rollouts.player import Player
from apprentice.server.web import ApiError
from apprentice.settings.values import NonNegative, Share


class Change(BaseModel, extra="forbid", allow_inf_nan=False, strict=True):
    """What is left out stays as it is."""

    cost: NonNegative = 0.0
    budget: Share | None = None


class Terms:
    def __init__(self, player: Player):
        self._recipe = recipe = player.recipe
        self._advising = next((own for own in player.abilities if isinstance(own, Advising)), None)
        self._cost, self._budget = recipe.advice_cost, None
        if recipe.calibrates and recipe.advice_budget is not None:
            self._budget = Budget(recipe.advice_budget)

    def for_request(self, briefing: Briefing) -> Briefing:
        if not (self._advising and self._recipe.expert):
            return briefing
        permits = self._budget.for_request() if self._budget else None
        return self._advising.priced(briefing, self._cost, permits)

    async def change(self, change: Change) -> dict[str, Any]:
        """Returns the terms as they then are."""
        if not self._recipe.expert:
            raise ApiError(404, "This agent was trained without an expert, so it asks nothing.")
        if change.budget is not None and not self._recipe.calibrates:
            message = "A budget needs a confidence to go by, and this run has asking=sampled."
            raise ApiError(400, message, param="budget")
        if "cost" in change.model_fields_set:
            self._cost = change.cost
        if "budget" in change.model_fields_set:
            self._budget = None if change.budget is None else Budget(change.budget)
        return {"cost": self._cost, "budget": self._budget and self._budget.share}
