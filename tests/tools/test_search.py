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
