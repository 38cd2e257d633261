from pathlib import Path

import pytest

from nbdist.diagnose.causes import CAUSES, is_victim_error, recognise
from nbdist.diagnose.causes.page import page
from nbdist.diagnose.causes.victim_errors import ECHOES
from nbdist.protocol.stages import STAGES


def spoken(phrase):
    return phrase.replace("…", " something ").replace("#", "7")


def test_the_page_of_causes_is_current():
    assert (Path(__file__).parents[4] / "docs" / "causes.md").read_text() == page() + "\n"


def test_entries_refer_to_what_exists():
    places = {*STAGES, *(f"after_{stage}" for stage in STAGES), "startup", "training", None}
    for cause in CAUSES.values():
        assert {*cause.explains, *cause.rivals} <= set(CAUSES) - {cause.id}
        assert not any(cause.id in CAUSES[symptom].explains for symptom in cause.explains)
        assert {cause.stage, *(sign.stage for sign in cause.signs)} <= places


def test_no_phrase_is_shadowed_by_another_cause():
    phrases = {
        phrase: cause.id
        for cause in CAUSES.values()
        for sign in cause.signs
        for phrase in sign.phrases
        if sign.strength != "clue"
    }
    assert {phrase: recognise(spoken(phrase)).cause for phrase in phrases} == phrases


def test_no_echo_is_a_cause():
    assert all(is_victim_error(spoken(echo)) and not recognise(spoken(echo)) for echo in ECHOES)


def test_recognition_gives_the_words_as_they_were_written():
    found = recognise("ValueError: Attempting to un\nscale `FP16` gradients.")
    assert (found.cause, found.confidence) == ("dtype-mismatch", "proven")
    assert found.words == "Attempting to un\nscale `FP16` gradients"
    assert "float32" in found.fixes[0]


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'label'",
        "UserWarning: Can't initialize NVML",
        "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the "
        "same",
    ],
)
def test_other_text_is_not_recognised(text):
    assert recognise(text) is None
    assert not is_victim_error(text)
