"""Every setting that is plain data, in groups. `docs/settings.md` is written from them."""

import difflib
from typing import Any, Self

from pydantic import ValidationError

from apprentice.errors import UserError
from apprentice.settings.advice import DEFAULT_ENCODER as DEFAULT_ENCODER
from apprentice.settings.declaration import Mark, marked
from apprentice.settings.hardware import ScalingSettings
from apprentice.settings.learning import ImitationSettings
from apprentice.settings.playing import EpisodeSettings, EvaluationSettings, ModelSettings
from apprentice.settings.values import Typed, read_as


class Settings(
    ScalingSettings, ImitationSettings, EvaluationSettings, EpisodeSettings, ModelSettings
):
    def __init__(self, **settings: Any):
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(self._explain(error)) from None

    def with_settings(self, **changes: Any) -> Self:
        """A checked copy with some settings changed."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        for name, value in changes.items():
            if isinstance(value, Typed) and (field := type(self).model_fields.get(name)):
                changes[name] = read_as(field.annotation, value)
        return type(self)(**(given | changes))

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        faults: dict[str, str] = {}
        for fault in error.errors():
            name = str(fault["loc"][0]) if fault["loc"] else ""
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name, cls.model_fields, n=1)
                hint = f" Did you mean {close[0]}?" if close else ""
                message = f"There is no setting {name!r}.{hint}"
            elif fault["type"] == "missing":
                message = f"The setting {name} is required."
            elif name:
                message = f"Setting {name}={fault['input']!r:.80}: {message}."
            faults.setdefault(name, message)
        return "\n".join(faults.values())


FREE_ON_RESUME = frozenset(marked(Settings, Mark.FREE))
FIXED_BY_TRAINING = marked(Settings, Mark.FIXED)
READ_BY_EVALUATION = frozenset(marked(Settings, Mark.EVALUATED))
READ_BY_SERVING = frozenset(marked(Settings, Mark.SERVED))
MODEL_SETTINGS = marked(Settings, Mark.MODEL)
PATH_SETTINGS = marked(Settings, Mark.MODEL | Mark.PATH)
