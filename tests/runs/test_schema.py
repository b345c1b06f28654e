"""What is stored is stated in the schema, whatever the dataclasses hold."""

import json
from dataclasses import dataclass, fields

import pytest

from apprentice import Ending, Episode, Run, Step, UserError
from apprentice.episode import Blame, Consultation
from apprentice.runs.episode_files import read_episodes, write_episodes
from apprentice.runs.schema import STORED
from apprentice.runs.writer import RunWriter
from apprentice.tasks.splits import Sides

UNSTORED = {"HostedStep": {"parsed"}}
"""By class, the fields that are left out on purpose. Any other new field needs a new format."""

EPISODE = Episode(
    "t",
    [Step([1, 2], [3], [-0.5], text="é"), Step([1, 2, 3, 4], [5], message={"role": "assistant"})],
    ending=Ending.ERROR,
    blame=Blame.MODEL,
    consultations=[Consultation(0.1, "agent")],
)
LINE = (
    b'{"task_id": "t", "steps": [{"prompt_ids": [1, 2], "action_ids": [3], "logprobs": [-0.5], '
    b'"advantages": [], "rewards": {}, "role": "agent", "version": 0, "state": "", '
    b'"cut_off": false, "text": "\\u00e9", "values": [], "token_rewards": [], "called": [], '
    b'"malformed": 0, "message": null, "place": 0, "draft": null, "kept": 0}, '
    b'{"prompt_ids": [4], "action_ids": [5], "logprobs": [], '
    b'"advantages": [], "rewards": {}, "role": "agent", "version": 0, "state": "", '
    b'"cut_off": false, "text": "", "values": [], "token_rewards": [], "called": [], '
    b'"malformed": 0, "message": {"role": "assistant"}, "place": 0, "draft": null, "kept": 3}], '
    b'"outcome": null, "ending": "error", "group": 0, "messages": [], "metrics": {}, '
    b'"role_outcomes": {}, "error": null, "error_type": "", "blame": "model", '
    b'"next_prompt_ids": [], "next_value": 0.0, "consultations": [{"cost": 0.1, "role": "agent", '
    b'"answer": null, "lesson": "", "is_final": true}]}\n'
)


@pytest.mark.parametrize("kind", STORED, ids=lambda kind: kind.__name__)
def test_every_field_is_stored_or_declared_unstored(kind):
    for own in (kind, *kind.__subclasses__()):
        if own.__module__.startswith("apprentice."):
            names = {field.name for field in fields(own)}
            assert names - UNSTORED.get(own.__name__, set()) == set(STORED[kind])


def test_the_bytes_of_an_episode(tmp_path):
    write_episodes(file := tmp_path / "episodes.jsonl", [EPISODE])
    assert file.read_text().encode() == LINE
    (read,) = read_episodes(file)
    assert read == EPISODE and read.ending is Ending.ERROR and read.blame is Blame.MODEL


def test_the_bytes_of_a_split(tmp_path):
    sides = Sides([1], ["a"], samples={"s": [1]}, trained_keys=["k"])
    run = RunWriter(tmp_path, {"format": 2}, sides).run
    assert run.split_file.read_bytes() == (
        b'{"held_out": [1], "validation": ["a"], "borrowed": [], "samples": {"s": [1]}, '
        b'"trained_keys": ["k"], "held_out_keys": [], "ids_in_any_case": true}'
    )
    assert run.recorded_sides == sides


def test_a_field_outside_the_schema_is_not_written(tmp_path):
    @dataclass
    class Richer(Step):
        parsed: str = "more"

    write_episodes(file := tmp_path / "episodes.jsonl", [Episode(0, [Richer([1], [2])])])
    assert next(read_episodes(file)).steps == [Step([1], [2])]


@pytest.mark.parametrize(
    "line",
    [
        LINE[:50],
        b"\xff\n",
        b"7\n",
        b"{}\n",
        LINE.replace(b'"kept": 3', b'"keep": 3'),
        LINE.replace(b'"version": 0, ', b""),
        LINE.replace(b'"group"', b'"team": 1, "group"'),
        LINE.replace(b'"ending": "error"', b'"ending": "lost"'),
    ],
    ids=["cut", "binary", "number", "empty", "no kept", "missing", "unknown", "ending"],
)
def test_a_damaged_episode_is_named_by_file_and_line(tmp_path, line):
    (file := tmp_path / "episodes.jsonl").write_bytes(LINE + line)
    with pytest.raises(UserError, match=r"Line 2 of .*episodes\.jsonl is damaged"):
        list(read_episodes(file))


def test_damaged_metrics_are_named_but_a_line_being_written_is_left_out(tmp_path):
    run = Run(tmp_path)
    run.metrics_file.write_text('{"update": 1}\n{"upd')
    assert run.metrics == [{"update": 1}]
    run.metrics_file.write_text('{"update": 1}\n{"upd\n')
    with pytest.raises(UserError, match=r"Line 2 of .*metrics\.jsonl is damaged"):
        run.metrics  # noqa: B018


def test_a_split_that_is_damaged_or_gone_is_not_guessed(recipe, tmp_path):
    run = RunWriter(tmp_path, {"format": 2}, Sides()).run
    for spoil in (
        lambda file: file.write_text(json.dumps({"held_out": []})),
        type(tmp_path).unlink,
    ):
        spoil(run.split_file)
        with pytest.raises(UserError, match=r"split\.json is damaged"):
            recipe.of_run(tmp_path).split_tasks()
