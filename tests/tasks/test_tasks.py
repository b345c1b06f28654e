import json
from collections import Counter
from copy import deepcopy
from itertools import islice

import pyarrow.parquet
import pytest
import scripted

from apprentice import ToolEnv, UserError
from apprentice.rewards import exact_match
from apprentice.tasks import Task, read_records
from apprentice.tasks.order import endless

ROWS = [{"q": "a, b", "answer": "007"}, {"q": "é", "answer": "NA"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("t.JSONL", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("t.jsonl", json.dumps(ROWS, indent=2)),
        ("t.json", "\ufeff" + json.dumps(ROWS)),
        ("t.json", "\n".join(map(json.dumps, ROWS))),
        ("t.csv", 'q,answer\n"a, b",007\né,NA\n'),
        ("t.CSV", "\ufeff;;\r\nq;answer;\r\na, b;007;\r\n;;\r\né;NA;\r\n"),
        ("t.csv", 'q, answer\n"a, b", 007\né, NA\n'),
        ("t.csv", 'My tasks\n\nq,answer\n"a, b",007\né,NA\n'),
        ("t.csv", "Tasks 2026;\nSaved today;\nq;answer\na, b;007\né;NA\n"),
        ("t.csv", "sep=;\nq;answer\na, b;007\né;NA\n"),
        ("t.tsv", "q\tanswer\na, b\t007\né\tNA"),
    ],
)
def test_files_as_people_save_them_give_the_same_records(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_records(tmp_path / name)) == ROWS


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (
            'The prompt\n"Sum up:\nname,age\nAnn,3\nBob,4"',
            {"The prompt": "Sum up:\nname,age\nAnn,3\nBob,4"},
        ),
        (",answer\nFrance,Paris\nItaly,Rome\nPeru,Lima", {"answer": "Paris"}),
    ],
)
def test_a_header_is_not_taken_for_a_title(tmp_path, text, first):
    (tmp_path / "t.csv").write_text(text)
    assert next(read_records(tmp_path / "t.csv")) == first


def test_parquet_loads(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    assert list(read_records(tmp_path / "t.parquet")) == ROWS


def test_a_tables_fields_are_found_in_any_letter_case(tmp_path):
    (tmp_path / "t.csv").write_text("Question,ANSWER\nWho?,None\n")
    task = deepcopy(next(read_records(tmp_path / "t.csv")))
    assert (task["question"], task["Question"], task.get("answer")) == ("Who?", "Who?", "None")
    assert "answer" in task and "other" not in task


@pytest.mark.parametrize("truth", ["Paris", ["Paris", "Lutetia"], {"target": ["Paris"]}])
def test_a_verl_files_prompt_and_ground_truth_are_usable_as_they_are(tmp_path, truth):
    record = {
        "data_source": "nq",
        "prompt": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Where?"},
        ],
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"split": "train", "index": 0},
        "env_kwargs": '{"env_type": "tool"}',
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "t.parquet")
    (task,) = read_records(tmp_path / "t.parquet")

    def grade(answer):
        return exact_match(answer, task["reward_model"]["ground_truth"])

    played = scripted.episode(["Paris"], env=lambda _: ToolEnv(task["prompt"], outcome=grade))
    assert (task, played.outcome, played.messages[:2]) == (record, 1, record["prompt"])


def test_a_hub_name_reaches_the_datasets_library(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "set").mkdir()
    (tmp_path / "set/test.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    monkeypatch.chdir(tmp_path)
    assert list(read_records("hf:set:default:test")) == ROWS
    with pytest.raises(UserError, match="Unknown split"):
        list(read_records("hf:set:train"))


def test_records_of_different_shapes_come_back_unchanged(tmp_path):
    rows = [{"a": 1}, {"b": "x"}, {"a": "1"}]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert Task.read([str(tmp_path / "t.jsonl")]) == [Task(n, row) for n, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.jsonl", b'{"a": 1}\n{"a": ', "t.jsonl, line 2: not JSON"),
        ("t.jsonl", b"{}\n[1]", "line 2: a record must be a JSON object"),
        ("t.jsonl", b"\n", "holds no tasks"),
        ("t.jsonl", b'{"id": 1}\n{"id": 1}', "Two tasks have the id 1"),
        ("t.csv", b"Two words\nRed, green\nOne, two", "line 2: its 2 cells do not fit"),
        ("t.csv", b'A title\nq,answer\na,b\n"open,b', "line 4: unexpected end of data"),
        ("t.json", b'[{"a": 1},\n{"a": }]', "t.json, line 2: not JSON"),
        pytest.param("t.jsonl", b'{}\n{"a":' + b"[" * 10**5, "line 2: .* nest 64", id="deep"),
        pytest.param(
            "t.json", b'[{"a":' + b"[" * 70 + b"]" * 70 + b"}]", "record 1: .* nest", id="nested"
        ),
        pytest.param("t.jsonl", b'{"a": "' + b"x" * 17_000_000, "line 1: .* at most", id="large"),
        ("t.csv", "q\n中国的首都".encode("gbk"), "line 2: .* not UTF-8"),
        ("t.parquet", b"junk", "Cannot read"),
        ("t.xls", b"", "must end in"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        Task.read([str(tmp_path / name)])


def test_every_epoch_has_each_task_once():
    drawn = list(islice(endless(range(7), 0), 21))
    assert all(Counter(drawn[n : n + 7]) == Counter(range(7)) for n in (0, 7, 14))
    assert drawn[:7] != drawn[7:14]
