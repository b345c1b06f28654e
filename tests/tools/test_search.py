import json

import pytest
import tiny

from apprentice import UserError
from apprentice.tools import BM25Index, DenseIndex, Passage, Searcher, read_passages

PASSAGES = [
    Passage("Venus", "Venus lies beyond Mercury. Unlike Mercury it has clouds, and Mercury none."),
    Passage("Mercury (planet)", "The smallest planet, close to the Sun."),
    Passage("Otter", "A playful animal of rivers."),
]


def test_a_named_title_comes_first_and_nothing_is_shown_twice():
    searcher = Searcher(BM25Index(PASSAGES), passages=1, words=3)
    assert [searcher.search("mercury") for _ in range(3)] == [
        "Mercury (planet): The smallest planet,...",
        "Venus: Venus lies beyond...",
        "Nothing found.",
    ]


@pytest.mark.parametrize("query", ["", "the", "zebra"])
def test_a_query_that_matches_nothing_finds_nothing(query):
    assert BM25Index(PASSAGES).rank(query, 5) == []


def test_an_index_is_reused_until_its_passages_change(monkeypatch):
    first = BM25Index(PASSAGES)
    assert BM25Index(PASSAGES[1:]).folder != first.folder
    monkeypatch.setattr(BM25Index, "_build", None)
    assert BM25Index(PASSAGES).rank("rivers", 5) == [PASSAGES[2]]


def test_dense_ranking_equals_sentence_transformers_own(tmp_path):
    import sentence_transformers as library

    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    folder = tiny.save_model(tmp_path / "encoder", with_tokenizer=tokenizer)
    passages = [Passage("", f"passage {n * n} " + "xyz"[n % 3] * n) for n in range(300)]
    encoder = library.SentenceTransformer(folder)
    vectors = encoder.encode([passage.text for passage in passages])
    (hits,) = library.util.semantic_search(encoder.encode("passage 49 y"), vectors, top_k=5)
    expected = [passages[hit["corpus_id"]] for hit in hits]
    assert DenseIndex(passages, folder).rank("passage 49 y", 5) == expected


def test_a_folder_of_documents_becomes_passages(tmp_path):
    (tmp_path / "docs/.git").mkdir(parents=True)
    (tmp_path / "docs/.git/hidden.txt").write_text("secret")
    (tmp_path / "docs/Guide.MD").write_text("one two\nthree")
    (tmp_path / "docs/more.jsonl").write_text(json.dumps({"Title": "T", "text": "four"}))
    expected = [("Guide", "one two"), ("Guide", "three"), ("T", "four")]
    assert list(read_passages(tmp_path / "docs", words=2)) == expected
    (tmp_path / "docs/more.jsonl").write_text(json.dumps({"body": "four"}))
    with pytest.raises(UserError, match=r"has no text\. Its fields are: body"):
        list(read_passages(tmp_path / "docs"))


@pytest.mark.parametrize(("follow_links", "second"), [(False, "Lighthouses"), (True, "Ida Moss")])
def test_following_links_prefers_a_match_that_was_named(tmp_path, follow_links, second):
    passages = [
        Passage("Blue Harbour", "A lighthouse novel by Ida Moss."),
        Passage("Lighthouses", "The lighthouse in the novel."),
        Passage("Ida Moss", "She wrote one novel, and she was born in Kelby."),
    ]
    searcher = Searcher(BM25Index(passages, tmp_path), 1, follow_links=follow_links)
    titles = [searcher.search("Blue Harbour lighthouse novel").partition(":")[0] for _ in range(2)]
    assert titles == ["Blue Harbour", second]


@pytest.mark.parametrize(
    ("query", "wanted", "other"),
    [
        ("优惠券", "结账时输入优惠券即可减免运费。", "退货需要在七天内申请。"),
        ("猫", "我的猫很可爱", "我的狗很可爱"),
        ("iphone", "如何重置iPhone手机", "如何重置手机"),
        ("クーポン", "会計でｸｰﾎﾟﾝを使えます", "ポイントを使えます"),
        ("คูปอง", "ใช้คูปองเพื่อรับส่วนลด", "คืนสินค้าภายในเจ็ดวัน"),
        ("서울", "서울은 한국의 수도이다", "부산은 항구 도시이다"),
        ("किताब", "यह किताब नई है", "यह कुतुब मीनार है"),
        ("gate 7", "Flights to Rome leave from gate 7.", "Gate 1 opens at 7."),
        ("plan a", "Our customers like plan A.", "Plan B is a plan."),
        ("vitamin C", "Oranges are rich in vitamin C.", "Vitamin D is sunlight."),
        ("C++", "A short course on C++.", "A course on C."),
        ("IT desk", "The IT desk is upstairs.", "It is a desk."),
        ("cafe\u0301", "The café is open.", "The bar is open."),
        ("Zurich", "Trains to Zu\u0308rich.", "Trains to Bern."),
        ("STRASSE", "Die Straße ist lang.", "Der Weg ist lang."),
        ("office", "The o\ufb03ce is shut.", "The shop is shut."),
        ("refund", "Ask for a re\xadfund.", "Ask for a fund."),
        ("Acme", "Made by Acme™.", "Made by hand."),
    ],
)
def test_keyword_search_finds_words_in_any_script_and_spelling(query, wanted, other):
    index = BM25Index([Passage("", other), Passage("", wanted)])
    assert index.rank(query, 1) == [Passage("", wanted)]


def test_an_index_is_built_again_when_words_are_split_differently(monkeypatch):
    first = BM25Index(PASSAGES)
    monkeypatch.setattr("apprentice.tools.indexes.SEARCH_TERMS_VERSION", 0)
    assert BM25Index(PASSAGES).folder != first.folder


@pytest.mark.parametrize(
    ("title", "text", "is_named"),
    [
        ("Ida Moss (writer)", "It is IDA MOSS\u2019s novel.", True),
        ("The Hague", "Born in Hague, she left.", True),
        ("南京", "他出生在南京市。", True),
        ("Moss", "A mossy stone.", False),
        ("", "", False),
    ],
)
def test_a_title_is_named_by_its_whole_words(title, text, is_named):
    assert Passage(title, "").is_named_in(text) == is_named


def test_a_result_without_spaces_keeps_to_the_word_limit():
    searcher = Searcher(BM25Index([Passage("", "输入优惠券即可减免运费" * 500)]), words=5)
    assert searcher.search("运费") == "输入优惠券..."
