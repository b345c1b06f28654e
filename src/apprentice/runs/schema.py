"""The fields that a run folder stores, in order. To change them is to make a new format."""

from typing import Any

from apprentice.episode import Consultation, Draft, Episode, Step
from apprentice.tasks.splits import Sides

STORED: dict[type, list[str]] = {
    Episode: """task_id steps outcome ending group messages metrics role_outcomes error error_type
        blame next_prompt_ids next_value consultations""".split(),
    Step: """prompt_ids action_ids logprobs advantages rewards role version state cut_off text
        values token_rewards called malformed message place draft""".split(),
    Draft: "kind signs confidence is_replaced".split(),
    Consultation: "cost role answer lesson is_final".split(),
    Sides: """held_out validation borrowed samples trained_keys held_out_keys
        ids_in_any_case""".split(),
}


def to_record[T](kind: type[T], value: T) -> dict[str, Any]:
    return {name: getattr(value, name) for name in STORED[kind]}


def from_record[T](kind: type[T], record: dict[str, Any]) -> T:
    if odd := record.keys() ^ STORED[kind]:
        raise ValueError(f"{kind.__name__} has missing or unknown fields: {sorted(odd)}")
    return kind(**record)
