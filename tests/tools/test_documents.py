import gzip
import zipfile

import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from apprentice import UserError
from apprentice.tools import read_passages

TEXT = "Refunds at the café take five days."
PAGE = """<html><head>{}<style>p {{ color: red }}</style><script>track()</script></head><body>
<h1>Re<b>fund</b>s</h1><p>at&nbsp;the<br>café</p><!-- draft --><table><tr><td>take</td><td>five</td>
</tr></table><ul><li><a href="x">days</a>.</li></ul></body></html>"""


def write_pdf(path, *pages):
    with rc_context({"pdf.fonttype": 42}), PdfPages(path) as pdf:
        for text in pages:
            figure = Figure()
            figure.text(0.1, 0.5, text)
            pdf.savefig(figure)


def write_docx(path):
    def paragraph(*runs):
        texts = (f'<w:r><w:t xml:space="preserve">{run}</w:t></w:r>' for run in runs)
        return f"<w:p>{''.join(texts)}</w:p>"

    cells = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in ("take", "five"))
    body = paragraph("Ref", "unds at the café") + f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "word/document.xml",
            '<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
            f"<w:body>{body}{paragraph('days.')}</w:body></w:document>",
        )


def html(encoding, head=""):
    return lambda path: path.write_text(PAGE.format(head), encoding)


WRITERS = [
    ("Guide.pdf", lambda path: write_pdf(path, "Refunds at the café", "take five days.")),
    ("Guide.DOCX", write_docx),
    ("Guide.html", html("utf-8")),
    ("Guide.htm", html("cp1252")),
    ("Guide.htm", html("utf-16", '<meta charset="utf-8">')),
    ("Guide.html", html("mac-roman", '<meta charset="macintosh">')),
    ("Guide.markdown", lambda path: path.write_text(TEXT, "utf-8")),
    ("Guide.txt", lambda path: path.write_text(TEXT, "utf-16")),
    ("Guide.txt", lambda path: path.write_text(TEXT, "cp1252")),
    ("Guide.txt.gz", lambda path: path.write_bytes(gzip.compress(TEXT.encode()))),
]


@pytest.mark.parametrize(("name", "write"), WRITERS)
def test_ordinary_documents_are_read(tmp_path, name, write):
    write(tmp_path / name)
    for source in (tmp_path, tmp_path / name, tmp_path / "G*"):
        assert list(read_passages(source)) == [("Guide", TEXT)]


def test_whatever_is_left_out_is_named(tmp_path, caplog):
    write_pdf(tmp_path / "part.pdf", "Hello", "")
    write_pdf(tmp_path / "scan.pdf", "")
    for name in ("slides.pptx", "broken.docx", "broken.pdf", "budget.xlsx"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "meta.json").write_text('{"version": 2}')
    (tmp_path / "prices.csv").write_text("item,price\ntea,2\n")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "gone.txt").symlink_to(tmp_path / "nowhere")
    assert list(read_passages(tmp_path)) == [("part", "Hello")]
    assert [file.name for file in tmp_path.iterdir() if file.name not in caplog.text] == []
    assert "may be scans: [2]" in caplog.text


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.pdf", "as PDF"), ("a.docx", "as a Word"), ("a.pptx", "must end in"), ("b.txt", "No file")],
)
def test_a_document_that_is_asked_for_and_cannot_be_read_names_the_cause(tmp_path, name, cause):
    (tmp_path / name).with_stem("a").write_text("junk")
    with pytest.raises(UserError, match=cause):
        list(read_passages(tmp_path / name))


def test_a_file_of_passages_that_breaks_part_way_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "Hello"}\n{"txet": "Bye"}\n')
    with pytest.raises(UserError, match="record 2, has no text"):
        list(read_passages(tmp_path))


def test_links_are_followed_and_each_document_is_read_once(tmp_path):
    for name in ("docs", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").write_text(name)
        (tmp_path / name / "loop").symlink_to(tmp_path / "docs")
    (tmp_path / "docs/more").symlink_to(tmp_path / "other")
    (tmp_path / "docs/same.txt").symlink_to(tmp_path / "docs/docs.txt")
    (tmp_path / "docs/self").symlink_to(tmp_path / "docs/self")
    assert list(read_passages(tmp_path / "docs")) == [("docs", "docs"), ("other", "other")]


@pytest.mark.parametrize(
    "sentence", ["输入优惠券即可减免运费。", "クーポンをつかえます。", "ใช้คูปองเพื่อรับส่วนลด"]
)
def test_text_without_spaces_is_cut_into_passages_and_none_is_lost(tmp_path, sentence):
    (tmp_path / "a.txt").write_text(sentence * 500, "utf-8")
    texts = [passage.text for passage in read_passages(tmp_path)]
    assert "".join(texts) == sentence * 500
    assert all(200 <= len(text) < 400 for text in texts[:-1]) and len(texts) > 20


def test_a_short_name_without_spaces_is_one_word(tmp_path):
    (tmp_path / "a.txt").write_text("Nanjing (南京市) is a city", "utf-8")
    assert next(read_passages(tmp_path, words=3)).text == "Nanjing (南京市) is"
