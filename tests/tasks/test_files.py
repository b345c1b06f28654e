import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from apprentice import UserError
from apprentice.tasks import read_records, sources
from apprentice.tasks.records import Row, checked_record

ROWS = [{"q": "Où est le café, à Zürich?", "a": "“Là” \u2013 5 €"}, {"q": "Señor?", "a": "007"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


TEXTS = {
    "t.csv": table(ROWS),
    "t.tsv": table(ROWS, "\t"),
    "t.txt": table(ROWS, "\t"),
    "t.jsonl": LINES,
    "lines.json": LINES,
    "t.json": json.dumps(ROWS, ensure_ascii=False, indent=1),
}


@pytest.fixture
def read(tmp_path):
    def written_and_read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(tmp_path / name))

    return written_and_read


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", TEXTS)
def test_windows_encodings_give_the_clean_files_records(read, name, encoding):
    assert read(name, TEXTS[name].encode(encoding)) == ROWS


@pytest.mark.parametrize(
    "answer", ["café", "£5", "Größe", "São João", "naïve", "20°C", "it\u2019s"]
)
@pytest.mark.parametrize("rows_before", [0, 15_000])
def test_one_accent_is_enough_for_windows_1252(read, answer, rows_before):
    text = (
        "question,answer\r\n" + "Say hello.,hello\r\n" * rows_before + f"What is it?,{answer}\r\n"
    )
    assert read("t.csv", text.encode("cp1252"))[-1]["answer"] == answer


@pytest.mark.parametrize(
    "content",
    [
        "Какая столица России?".encode("cp1251"),
        "日本の首都はどこですか".encode("cp932"),
        "中国的首都是哪里".encode("gbk"),
        "Ποια είναι η πρωτεύουσα".encode("cp1253"),
        "café or ".encode() + "café".encode("cp1252"),
        "北京 or ".encode() + "café".encode("cp1252"),
        "smile 😀".encode()[:-1],
        "smile \ud83d".encode(errors="surrogatepass"),
    ],
)
@pytest.mark.parametrize("rows_before", [1, 5000])
def test_text_that_would_be_garbled_is_refused_with_its_line(read, content, rows_before):
    with pytest.raises(UserError, match=f"line {rows_before + 2}: .* not UTF-8"):
        read("t.csv", b"q,a\n" + b"plain,x\n" * rows_before + content + b",x\n")


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4))
def test_any_text_comes_back_from_utf_8(tmp_path_factory, cells):
    rows = [{"number": str(number), "text": cell} for number, cell in enumerate(cells)]
    folder = tmp_path_factory.mktemp("texts")
    (folder / "t.csv").write_bytes(table(rows).encode())
    (folder / "t.json").write_bytes(json.dumps(rows, ensure_ascii=False).encode())
    assert list(read_records(folder)) == rows * 2


@pytest.mark.parametrize(
    "rows",
    [
        '"Hi\tx\nplain\ty\npipe of 12"\tz\n',
        'x\t"Hi\r\n\r\nz\tpipe of 12"\r\n',
        'x\t"Hi\npipe of 12"\tz\n',
        '"Big\t1\nmid\t2\t\nsize 12"\t3\n',
        '"Big\t1\t\nsize 12"\t3\t\n',
        '"Big\t1\nmid\nsize 12"\t3\n',
        '"Big\nmid\t2\nsize 12"\t3\n',
        '"Hi" she said\tx\n',
        '"Hi\tx\nplain\ty\n',
    ],
)
def test_stray_quotes_never_merge_the_rows_of_a_tsv(read, rows):
    with pytest.raises(UserError, match=r"line 3: .*quote"):
        read("t.tsv", "q\ta\nfirst\trow\n" + rows)


@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", 'q,a\n"Hi,x\npipe of 12",z\n'), ("t.tsv", 'q\n"Hi\npipe of 12"\n')]
)
def test_lines_that_may_well_be_one_cell_are_read_so_and_named(read, caplog, name, text):
    assert len(read(name, text)) == 1
    assert "line 2: a quote joins 2 lines" in caplog.text


@pytest.mark.parametrize("cell", ["two\nlines", "if x:\n\treturn 1", 'a 12" pipe', "a\tb\nc\td"])
def test_a_tsv_cell_that_a_spreadsheet_quoted_stays_whole(read, cell):
    rows = [{"q": "x", "a": cell}, {"q": cell, "a": "y"}]
    assert read("t.tsv", table(rows, "\t")) == rows


@pytest.mark.parametrize("separator", ",;")
def test_a_tsv_with_another_separator_has_its_columns(read, separator):
    assert read("t.tsv", table(ROWS, separator)) == ROWS


@pytest.mark.parametrize(("name", "cell"), [("q", "Red, or green?"), ("Question, in full", "Why?")])
def test_a_tsv_of_one_column_keeps_its_commas(read, name, cell):
    assert read("t.tsv", f"{name}\n{cell}\n") == [{name: cell}]


def test_a_separator_within_a_quoted_name_does_not_count(read):
    assert read("t.csv", '"a, b, c";d\n1;2\n') == [{"a, b, c": "1", "d": "2"}]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_files_joined_end_to_end_give_the_records_of_both(read, name):
    assert read(name, TEXTS[name].encode("utf-8-sig") * 2) == ROWS * 2


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("t.jsonl", '{"q": "\\ud83d\\ude00"}\n{"q": "Hi \\ud83d"}', "line 2"),
        ("t.jsonl", '{"q": [{"\\uDE00": 1}]}', "line 1"),
        ("t.json", '[{"q": "ok"}, {"q": ["Hi \\ud83d"]}]', "record 2"),
        ("t.csv", "q\nok\nHi \ud83d!\n".encode("utf-16", "surrogatepass"), "line 3"),
    ],
)
def test_half_an_emoji_is_named_with_its_place(read, name, content, place):
    with pytest.raises(UserError, match=f"{place}: .*half of a"):
        read(name, content)


def test_half_an_emoji_in_parquet_is_named_with_its_record(tmp_path):
    column = pa.array([b"fine", b"Hi \xed\xa0\xbd"]).view(pa.string())
    pq.write_table(pa.table({"q": column}), tmp_path / "t.parquet")
    with pytest.raises(UserError, match=r"record 2: .*half an emoji"):
        list(read_records(tmp_path / "t.parquet"))


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
@pytest.mark.parametrize("name", TEXTS)
def test_compressed_files_load(read, name, suffix, library):
    packed = library.compress(TEXTS[name].encode())
    assert read(name + suffix, packed) == ROWS
    for damaged in (packed[:-20], b"not compressed"):
        with pytest.raises(UserError, match="Cannot read"):
            read(name + suffix, damaged)


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("t.jsonl.gz", b'{"q": "', b"x"),
        ("t.json.gz", b'[{"q": "', b"x"),
        ("t.csv.gz", b"q\n", b"x"),
        ("t.csv.gz", b'q\n"', b"x" * 997 + b'\n","'),
    ],
)
def test_a_small_file_that_unpacks_to_gigabytes_is_refused(
    read, monkeypatch, name, start, repeated
):
    monkeypatch.setattr("apprentice.tasks.files.MAX_UNPACKED", 20_000_000)
    megabyte = gzip.compress(repeated * (1_000_000 // len(repeated)))
    with pytest.raises(UserError, match="at most"):
        read(name, gzip.compress(start) + megabyte * 4000)


@pytest.mark.parametrize(
    "content", [{"data": ROWS}, {"version": 2, "tags": ["a"], "data": ROWS}, {"quiz": ROWS}]
)
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_within_an_object_gives_its_records(read, content, indent):
    assert read("t.json", json.dumps(content, indent=indent)) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        {"train": ROWS, "test": ROWS},
        {"question": "Which?", "options": ROWS},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ],
)
def test_an_object_that_wraps_no_single_array_is_refused_with_its_fields(read, content):
    with pytest.raises(UserError, match=f"fields .*{next(iter(content))}"):
        read("t.json", json.dumps(content))
    assert read("t.jsonl", json.dumps(content)) == [content]


def workbook(*sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for row in rows:
            sheet.append(row)
    return book


def saved(book):
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("value", "layout", "shown"),
    [
        (12.0, "General", "12"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (123456789012345, "General", "123456789012345"),
        (True, "General", "TRUE"),
        (None, "General", ""),
        ("007", "@", "007"),
        (7, "000", "007"),
        (2.675, "0.00", "2.68"),
        (0.25, "0%", "25%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (-5, "0;[Red]0", "-5"),
        (5, "#,##0.00\\ [$€-407]", "5.00 €"),
        (5, '0" %"', "5 %"),
        (datetime.date(2024, 2, 1), "mm-dd-yy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 5, 7), "yyyy-mm-dd hh:mm:ss", "2024-02-01 09:05:07"),
        (datetime.time(9, 5), "hh:mm", "09:05"),
        (datetime.timedelta(hours=30), "[h]:mm:ss", "30:00:00"),
        ('a,_x000D_\n"b" _xD83D__xDE00_', "General", 'a,\r\n"b" 😀'),
    ],
)
def test_a_spreadsheets_cell_is_the_text_that_it_shows(read, value, layout, shown):
    book = workbook([["Q", "Answer"], ["x", value]])
    book.active["B2"].number_format = layout
    (task,) = read("t.xlsx", saved(book))
    assert (task, task["answer"]) == ({"Q": "x", "Answer": shown}, shown)


def test_a_workbook_gives_its_only_table_and_names_the_other_sheets(read, caplog):
    rows = [["Quiz"], [], ["q", "a"], [], *(list(row.values()) for row in ROWS)]
    book = workbook([], [["A note"], ["Saved today"]], [[None, *row] for row in rows])
    assert read("t.xlsx", saved(book)) == ROWS
    assert "leaving out ['Sheet1']" in caplog.text
    book = workbook([["q", "a"], [1, 2]], [["q", "a"], [3, 4]])
    with pytest.raises(UserError, match="each of the sheets"):
        read("t.xlsx", saved(book))
    book["Sheet1"].sheet_state = "hidden"
    assert read("t.xlsx", saved(book)) == [{"q": "1", "a": "2"}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["x", "=1+1"], "row 3: the formula in B3"),
        (["x", "y", "z"], "row 3: its 3 cells"),
        (["x", "Hi _xD83D_"], "row 3: .*half of an emoji"),
    ],
)
def test_a_bad_row_of_a_workbook_is_named(read, row, cause):
    with pytest.raises(UserError, match=cause):
        read("t.xlsx", saved(workbook([["q", "a"], ["two\nlines", "b"], row])))


def test_a_formula_gives_its_saved_result(read):
    content = saved(workbook([["a", "b"], ["=1+1", '=""']]))
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(new := io.BytesIO(), "w") as z,
    ):
        for name in old.namelist():
            part = old.read(name).replace(b"<v></v>", b"<v />").replace(b"<v/>", b"<v />")
            part = part.replace(b"1+1</f><v />", b"1+1</f><v>2</v>")
            z.writestr(name, part.replace(b'<c r="B2"', b'<c r="B2" t="str"'))
    assert read("t.xlsx", new.getvalue()) == [{"a": "2", "b": ""}]


def test_a_damaged_or_oversized_workbook_is_refused(read, monkeypatch):
    with pytest.raises(UserError, match="as an Excel workbook"):
        read("t.xlsx", "q,a\n")
    monkeypatch.setattr("apprentice.tasks.files.MAX_UNPACKED", 100_000)
    with pytest.raises(UserError, match="may unpack to"):
        read("t.xlsx", saved(workbook([[f"{n}" * 30_000] for n in range(9)])))


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "set [v2]"
    folder.mkdir()
    for number, row in enumerate(ROWS):
        pq.write_table(pa.Table.from_pylist([row]), folder / f"train-{number}.parquet")
    for name in ("_SUCCESS", "._train-0.parquet", "~$train.xlsx", "README.txt"):
        (folder / name).write_text("Not tasks\nat all")
    return folder


@pytest.mark.parametrize("pattern", ["", "*", "train-*.parquet", "**/*.parquet", "*-[01].parquet"])
def test_a_folder_or_pattern_gives_its_shards_in_order(shards, pattern):
    assert list(read_records(shards / pattern)) == ROWS


def test_files_that_a_folder_leaves_out_are_named(shards, caplog):
    list(read_records(shards))
    assert caplog.messages[0].endswith(": README.txt.")
    with pytest.raises(UserError, match="No file matches"):
        list(read_records(shards / "*.csv"))


def test_a_folder_does_not_mix_test_tasks_into_training(shards):
    (shards / "test-0.jsonl").write_text(LINES)
    with pytest.raises(UserError, match=r"several splits \(test, train\)"):
        list(read_records(shards))


def test_a_partitioned_table_keeps_the_column_in_its_folders_names(tmp_path):
    rows = [{"q": "a", "city": "New York"}, {"q": "b", "city": "Rome"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "set", partition_cols=["city"])
    assert list(read_records(tmp_path / "set")) == rows


def test_objects_that_parquet_stores_exactly_come_back_unchanged(tmp_path):
    texts = pa.array(['{"a": 1}', '{"b": "x"}'], pa.json_())
    columns = {
        "json": texts,
        "nested": pa.StructArray.from_arrays([texts], ["arguments"]),
        "maps": pa.array([[{"a": 1}], [{"b": None}]], pa.list_(pa.map_(pa.string(), pa.int8()))),
        "price": [Decimal("1.50"), None],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert [list(record.values()) for record in read_records(tmp_path / "t.parquet")] == [
        [{"a": 1}, {"arguments": {"a": 1}}, [{"a": 1}], Decimal("1.50")],
        [{"b": "x"}, {"arguments": {"b": "x"}}, [{"b": None}], None],
    ]


def dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pa.Table.from_pylist, dataset, lambda r: dataset(r).with_format("numpy")]
)
def test_a_table_in_memory_gives_plain_json(make):
    rows = [
        {"n": 1, "text": "a", "share": 0.5, "options": [1, 2], "ok": True},
        {"n": 2, "text": None, "share": None, "options": [3], "ok": False},
    ]
    records = sources.records_in(make(rows))
    assert json.dumps(records) == json.dumps(rows)
    assert sources.is_table(make(rows)) and isinstance(records[0], Row)
    assert not any(map(sources.is_table, [rows, rows[0], "t.csv", pd.Series(rows)]))


def test_a_frame_keeps_its_named_index_and_loses_pandas_types():
    frame = pd.DataFrame(
        {
            "id": ["a", "b"],
            "day": pd.to_datetime(["2024-02-01", None]),
            "count": pd.array([1, None], "Int64"),
            7: [np.array([{"x": np.int64(1)}]), np.array([np.nan])],
        }
    )
    assert json.loads(json.dumps(sources.records_in(frame.set_index("id")))) == [
        {"id": "a", "day": "2024-02-01 00:00:00", "count": 1, "7": [{"x": 1}]},
        {"id": "b", "day": None, "count": None, "7": [None]},
    ]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ("Hi \ud83d",), "half of an emoji"),
        (lambda: "x" * 17_000_000, "characters at most"),
        (lambda: json.loads("[" * 70 + "]" * 70), "nest 64"),
    ],
)
def test_records_in_memory_are_checked_like_those_of_files(make, cause):
    with pytest.raises(UserError, match=f"DataFrame, record 2: .*{cause}"):
        sources.records_in(pd.DataFrame({"q": ["fine", make()]}, dtype=object))
    with pytest.raises(UserError, match=f"Task 1: .*{cause}"):
        checked_record({"q": make()}, "Task 1")


def test_a_frames_columns_of_one_name_are_refused():
    with pytest.raises(UserError, match="same name"):
        sources.records_in(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_a_long_plain_start_is_read_as_utf_8(read, caplog):
    assert (
        read("t.csv", "q\n" + f"{'plain ' * 200}\n" * 4000 + "£5 at 20°C\n")[-1]["q"]
        == "£5 at 20°C"
    )
    assert not caplog.text
