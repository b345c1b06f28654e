import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apprentice import Episode, Run, Step, ToolCall
from apprentice.chat.messages import assistant_message
from apprentice.episode import Consultation, Ending
from apprentice.runs.episode_files import write_episodes
from apprentice.viewer import browsing
from apprentice.viewer.browsing import Filter, search
from apprentice.viewer.transcripts import transcript

AWKWARD = st.text(' \n\t\b\x01\\"/:,{}_nu01aßİ\u0131Σςé\u0301\u0303😀\ud83d\xa0漢', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | AWKWARD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(AWKWARD, inner, max_size=2),
    max_leaves=4,
)


def run_of(folder, *episodes):
    run = Run(folder)
    write_episodes(run.episodes_file(1), episodes)
    run.metrics_file.write_text(json.dumps({"update": 1}) + "\n")
    return run


def found(run, text):
    return [episode.task_id for _, episode in search(run, Filter(text=text))[0]]


@pytest.fixture
def run(tmp_path):
    call = ToolCall("book", {"city": "Zürich", "nights": 2, "note": "late\narrival"})
    reply = assistant_message("", [call]) | {"reasoning_content": "Perhaps the STRASSE hotel."}
    aside = assistant_message("Notes", [ToolCall("weigh", {"grams": 12})])
    steps = [
        Step([1], [2], called=["weigh"], message=aside, place=1, role="night_clerk"),
        Step([1], [2], [], [0.5], {"bad_date": -0.1}, called=["book"], message=reply, place=1),
    ]
    question = {"role": "user", "content": 'Привет, ΟΔΟΣ İzmir 😀\ncafe\u0301 "C:\\new"'}
    episode = Episode("trip-7", steps, 0.0, Ending.OUT_OF_TURNS, messages=[question, reply])
    episode.error, episode.metrics = "KeyError: 'Überweisung'", {"exact_price": 2 / 3}
    episode.consultations = [Consultation(0.1, "agent", "Take the tram.")]
    plain = Episode("plain", outcome=1.0, messages=[{"role": "user", "content": "the red hat"}])
    return run_of(tmp_path, plain, episode)


@pytest.mark.parametrize(
    "text",
    [
        '"city":"Zürich"',
        'BOOK {"city":"ZÜRICH","nights":2,',
        r"late\narrival",
        'weigh {"grams":12}',
        "perhaps the straße",
        "keyerror: 'überweisung'",
        "пРИВЕТ",
        "οδος",
        "izmir 😀 CAFÉ",
        r'"c:\new"',
        "take the tram",
        "night_clerk",
        "trip-7",
        "out of turns",
        "bad date \N{MINUS SIGN}0.10",
        "advantage +0.50",
        "exact_price 0.67",
    ],
)
def test_search_finds_text_as_it_is_shown(run, text):
    assert found(run, text) == ["trip-7"]


@pytest.mark.parametrize("text", ["prompt_ids", "advantage +0.51", "redhat", "0.67", ".*", "\\d"])
def test_search_finds_nothing_that_an_episode_does_not_say(run, text):
    assert found(run, text) == []


@pytest.mark.parametrize("text", ["absent", "hat the red", "Прощай", "😡", '"city":"Bern"', "9876"])
def test_a_search_in_vain_parses_no_episode(run, text, monkeypatch):
    monkeypatch.setattr(browsing, "parse_episode", lambda _: pytest.fail("it parsed an episode"))
    assert found(run, text) == []


@settings(max_examples=300)
@given(text=AWKWARD, arguments=st.dictionaries(AWKWARD, VALUES, max_size=2), data=st.data())
def test_any_stretch_of_a_turn_is_found_in_any_case(tmp_path_factory, text, arguments, data):
    message = assistant_message(text, [ToolCall("f", arguments)])
    run = run_of(tmp_path_factory.getbasetemp() / "stretch", Episode(0, messages=[message]))
    (turn,) = transcript(next(run.episodes()), {"model": "unused"})["turns"]
    shown = unicodedata.normalize(
        "NFC", data.draw(st.sampled_from([turn["text"], f"f {turn['calls'][0]['text']}"]))
    )
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(shown))] * 2)))
    while any(map(unicodedata.combining, shown[end : end + 1])):  # a letter keeps its accents
        end += 1
    while any(map(unicodedata.combining, shown[start : start + 1])):
        start += 1
    case = data.draw(st.sampled_from([str, str.upper, str.lower]))
    assert found(run, case(shown[start:end])) == [0]


def test_text_that_episodes_share_is_found_in_each_of_them(tmp_path):
    def episode(name, question):
        said = [{"role": "system", "content": "No refunds."}, {"role": "user", "content": question}]
        return Episode(name, [Step([*range(300), len(question)], [2])], messages=said)

    run = run_of(tmp_path, episode("a", "A hat?"), episode("b", "A coat?"), episode("c", "A coat?"))
    assert run.episodes_file(1).read_text().count("refunds") == 1
    assert (found(run, "refunds"), found(run, "coat")) == (["a", "b", "c"], ["b", "c"])
    assert found(run, "hat") == ["a"]
