"""Cleaning answers. The samples are model-written, in the manner of chat models, and not recorded from an encoder."""

import pytest

from framekiln.core.curate import answers
from framekiln.core.curate.answers import Answer, NoCaption, cleaned, with_trigger

FOX = "A fox sits in snow."


@pytest.mark.parametrize(
    "answer",
    [
        f"<think>\nIt is a fox. Or a dog?\n</think>\n\n{FOX}",
        f"It may be a fox.</think>{FOX}",
        f"<|channel>thought\nA fox.<channel|>{FOX}<turn|>",
        f"Sure! Here's a caption for the image:\n\n{FOX}",
        f"Okay, here is a detailed description of the picture.\n\n**Caption:** {FOX}",
        f"Here’s the caption: “{FOX}”",
        f'"{FOX}"\n\nLet me know if you would like another.',
        f"## A winter scene\n\n{FOX}\n\n---\n*Note: no names were used.*",
        f"```text\n{FOX}\n```",
        f"> _{FOX}_",
        "A **fox** sits  in `snow`.<end_of_turn>\n",
        "The image shows a fox sits in snow.",
        "In this picture, a fox sits in snow.\x00",
    ],
)
def test_only_the_caption_is_left(answer):
    assert cleaned(Answer(answer)) == FOX


@pytest.mark.parametrize(
    "caption",
    [
        'A sign reads "I cannot help you".',
        '"OPEN" hangs above a door marked "EXIT"',
        "1girl, long_hair, looking_at_viewer",
        "Model trains stand on a shelf: one red, one blue.",
        "Sure-footed goats climb a cliff.",
        "The picture frame hangs askew.",
        "A woman holds a note: it is blank.",
        "一只狐狸坐在雪地里。",
    ],
)
def test_a_caption_that_only_resembles_chatter_is_kept(caption):
    assert cleaned(Answer(caption)) == caption


def test_a_list_becomes_one_line_and_inner_quotes_outlast_the_outer():
    assert cleaned(Answer("* **Subject:** A fox\n* **Setting:** snow.\n\n1. Dawn")) == "A fox, snow. Dawn"
    assert cleaned(Answer('"A sign reads "OPEN" at night."')) == 'A sign reads "OPEN" at night.'
    assert cleaned(Answer("'A fox's den.'")) == "A fox's den."


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (Answer(" \n"), answers.EMPTY),
        (Answer("<think>A fox.</think>..."), answers.EMPTY),
        (Answer("Here is the caption:"), answers.EMPTY),
        (Answer("<think>It is a fox. It", cut=True), answers.REASONING),
        (Answer("Thinking Process:\n1. Look at the fox.", cut=True), answers.REASONING),
        (Answer("I'm sorry, but I can't help with that."), answers.REFUSED),
        (Answer("I am unable to describe this image."), answers.REFUSED),
        (Answer("**I cannot** fulfil this request. It", cut=True), answers.REFUSED),
        (Answer("Please provide the image."), answers.REFUSED),
        (Answer("A fox, 1.5 m from St. Mary's, with", cut=True), answers.NO_SENTENCE),
    ],
)
def test_what_is_no_caption(answer, why):
    with pytest.raises(NoCaption, match=why):
        cleaned(answer)


@pytest.mark.parametrize("rest", [" It looks at Mr. J. Smith and", " It is 1.5 m", ""])
def test_a_cut_answer_ends_at_a_whole_sentence(rest):
    assert cleaned(Answer(FOX + rest, cut=True)) == cleaned(Answer(f'"{FOX}{rest}', cut=True)) == FOX


@pytest.mark.parametrize(
    ("text", "trigger", "names_subject", "caption"),
    [
        (FOX, "", True, FOX),
        (FOX, " ohwx, ", True, f"ohwx, {FOX}"),
        (f"Ohwx, ohwx: {FOX}", "ohwx", True, f"ohwx, {FOX}"),
        ("Ohwx sits. Snow falls on ohwx.", "ohwx", True, "ohwx sits. Snow falls on the subject."),
        ("snow, ohwx, dawn, ohwx", "ohwx", True, "ohwx, snow, dawn"),
        ("A fox sits by foxes.", "fox", True, "fox, the subject sits by foxes."),
        ("A c++ (v2) fox.", "c++ (v2)", False, "c++ (v2), A fox."),
    ],
)
def test_the_trigger_word_comes_first_and_once(text, trigger, names_subject, caption):
    assert with_trigger(text, trigger, names_subject) == caption
