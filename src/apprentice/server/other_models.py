"""Which model a request of an agent is for. The policy must never stand in for a judge."""

from collections.abc import Collection, Mapping
from typing import Any

from starlette.responses import Response

from apprentice.errors import StopRun, UserError, require
from apprentice.models.openai_client import PREFIX, client_options, failure
from apprentice.models.services import Service
from apprentice.server.web import ApiError

POLICY = "apprentice"


class OtherModel:
    """It gets an agent's requests as they are, and none of its replies is a step."""

    def __init__(self, name: str, target: Any):
        """`target` is `openai:NAME`, or an `openai.OpenAI` client that knows the same name."""
        self._openai = require("openai", "openai")
        if isinstance(target, str) and target.startswith(PREFIX) and target != PREFIX:
            name = target.removeprefix(PREFIX)
            target = self._openai.OpenAI(**client_options(name, None, None))
        if not isinstance(target, self._openai.OpenAI):
            raise UserError(f"other_models[{name!r}] must be 'openai:NAME' or an OpenAI client.")
        self._name, self._client, self._service = name, target, Service(name, target.api_key)

    def forward(self, path: str, body: dict[str, Any]) -> Response:
        try:
            content = self._client.post(path, body=body | {"model": self._name}, cast_to=bytes)
        except self._openai.OpenAIError as error:
            fault = failure(self._service, error)
            if getattr(error, "status_code", None) in (400, 413, 422):
                # The agent may have another way to ask, or the policy's text may be the reason.
                raise ApiError(400, str(fault)) from None
            raise fault from None
        self._service.answered()
        kind = "text/event-stream" if body.get("stream") else "application/json"
        return Response(content, media_type=kind)


class Models:
    """What a recipe says of its agent's model names."""

    def __init__(self, policy_models: Collection[str], other_models: Mapping[str, Any]):
        self.policy = {policy_models} if isinstance(policy_models, str) else set(policy_models)
        if both := (self.policy | {POLICY}) & set(other_models):
            raise UserError(f"{min(both)!r} cannot be both the policy and one of other_models.")
        self.others = {name: OtherModel(name, target) for name, target in other_models.items()}
        self.names = [POLICY, *sorted(self.policy - {POLICY}), *self.others]

    def check(self, names: Collection[str]) -> None:
        """Of the names that an episode has sent to the policy, a stranger must be the only one."""
        strangers = sorted(set(names) - self.policy - {POLICY, ""})
        if strangers and (self.policy or len(names) > 1):
            shown = " and ".join(repr(name) for name in sorted({*names, *self.policy}))
            raise StopRun(
                f"The agent asks for the models {shown}, and the policy would answer for each, "
                "even as its own judge. Say where another model's requests go, with "
                "over_http(other_models={NAME: 'openai:NAME'}), or list every name that means "
                "the policy, with over_http(policy_models=[...])."
            )
