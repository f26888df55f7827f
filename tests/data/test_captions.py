from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framekiln.core.data.items.captions import CaptionRule, compose, variants
from framekiln.core.data.limits import MAX_VARIANTS
from framekiln.core.media.limits import Unusable
from framekiln.core.media.text import decode_text

MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
LINES = st.lists(st.text(st.characters(exclude_categories=("Cc", "Cs"), exclude_characters="\ufeff")), min_size=1)
TAGS = st.lists(st.text("abc ():", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=12, unique=True)
SYNTAX = st.lists(st.sampled_from([*"{}|,\n ab", "|||", ";;;", "ohwx"]), max_size=30).map("".join)


@given(LINES, st.sampled_from(MARKED), st.sampled_from(["\n", "\r\n", "\r"]))
def test_marked_encodings_and_line_ends_give_the_same_text(lines, encoding, end):
    assert decode_text(("\ufeff" + end.join(lines)).encode(encoding)) == ("\n".join(lines).rstrip("\n"), "")


@given(st.binary(max_size=64))
def test_any_bytes_are_clean_text_or_refused(data):
    with suppress(Unusable):
        assert not {0, 13} & set(decode_text(data).content.encode())


@pytest.mark.parametrize(
    ("text", "encoding", "guess"),
    [
        ("the painter’s café, déjà vu, Größe", "cp1252", "Windows-1252"),
        ("a woman’s hat", "cp1252", "Windows-1252"),
        ("赤いマフラーの少女", "cp932", "CP932"),
        ("红色围巾的女孩", "gbk", "GB18030"),
        ("девушка в красном шарфе", "cp1251", "Windows-1251"),
        ("紅色圍巾的女孩坐在長椅上", "big5", "Big5"),
        ("빨간 목도리를 한 소녀", "euc-kr", "CP949"),
        ("red scarf, naïve", "utf-16-le", "utf-16"),
        ("red scarf, naïve", "utf-16-be", "utf-16"),
    ],
)
def test_undeclared_encodings_are_guessed_and_named(studio, text, encoding, guess):
    studio.picture("a.png", text.encode(encoding))
    dataset = studio.load()
    assert dataset.items[0].caption == text and studio.warned(dataset, guess, "a.png")


@pytest.mark.parametrize("end", ["\0", "\0\r\n", "\n" + "\0" * 500, "\x1a"], ids=range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["mira", "mira, café, 猫"])
def test_padding_after_a_caption_is_dropped(studio, text, encoding, end):
    studio.picture("a.png", (text + end).encode(encoding))
    dataset = studio.load()
    assert dataset.items[0].caption == text and not dataset.warnings


def test_a_caption_cut_within_a_letter_keeps_the_rest_and_is_named(studio):
    studio.picture("a.png", "café, 猫".encode()[:-1])
    dataset = studio.load()
    assert dataset.items[0].caption.startswith("café, ") and studio.warned(dataset, "lost", "a.png")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("red\xa0scarf", "00A0"),
        ("a girl on a bench, " * 20 + "\x1b[0m", "001B"),
        ("mi\u200bra", "200B"),
        ("👩\u200d💻", None),
    ],
    ids=range(4),
)
def test_invisible_characters_are_kept_and_named(studio, text, code):
    studio.picture("a.png", text)
    dataset = studio.load()
    assert dataset.items[0].caption == text
    assert studio.warned(dataset, f"U+{code}", "a.png") if code else not dataset.warnings


def test_captions_are_literal_and_keep_every_line(studio):
    studio.picture("a.png", " (toy:1.2), {a|b},,x \\y\r\nsecond line\r\n".encode("utf-16"))
    dataset = studio.load()
    assert dataset.items[0].variants == ("(toy:1.2), {a|b},,x \\y\nsecond line",) and not dataset.warnings


@given(TAGS, st.integers(0, 4), st.integers())
def test_shuffling_keeps_every_tag_and_the_kept_ones_in_place(tags, keep, seed):
    for variant in variants(" ,".join(tags), CaptionRule(trigger="T", shuffle=True, keep=keep, seed=seed)):
        assert variant.split(", ")[: keep + 1] == ["T", *tags[:keep]]
        assert sorted(variant.split(", ")[1:]) == sorted(tags)


@given(SYNTAX, SYNTAX, st.booleans(), st.booleans(), st.floats(0, 1), st.integers(0, 3), st.integers(1, MAX_VARIANTS))
def test_the_trigger_is_in_every_variant_of_any_caption(text, prefix, shuffle, wildcards, dropout, keep, count):
    rule = CaptionRule("ohwx", prefix, "", shuffle, keep, dropout, wildcards, False, ",", "|||", ";;;", count)
    drawn = variants(text, rule)
    assert 1 <= len(drawn) <= MAX_VARIANTS and drawn == variants(text, rule)
    assert all("ohwx" in caption for caption in (*drawn, compose(text, rule)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a, b", "cat, a, b"),
        ("cat, a", "cat, a"),
        ("cat girl, a", "cat girl, a"),
        ("catalog", "cat, catalog"),
        ("", "cat"),
    ],
)
def test_the_trigger_is_not_doubled(text, expected):
    assert compose(text, CaptionRule(trigger="cat")) == expected
    for variant in variants(text, CaptionRule(trigger="cat", shuffle=True)):
        assert sorted(variant.split(", ")) == sorted(expected.split(", "))


def test_tag_dropout_drops_at_its_rate_and_follows_the_seed():
    text = ", ".join(f"tag{number}" for number in range(100))
    drawn = variants(text, CaptionRule(tag_dropout=0.25, keep=1, variants=64))
    assert all(caption.startswith("tag0, ") for caption in drawn)
    assert sum(caption.count(",") for caption in drawn) / (64 * 99) == pytest.approx(0.75, abs=0.02)
    assert drawn != variants(text, CaptionRule(tag_dropout=0.25, keep=1, variants=64, seed=1))


def test_separators_fix_both_ends_and_bind_tags():
    rule = CaptionRule(shuffle=True, keep_separator="|||", secondary_separator=";;;", variants=32)
    assert set(variants("a, b ||| c;;;d, e ||| f", rule)) == {"a, b, c,d, e, f", "a, b, e, c,d, f"}
    assert compose("a, b ||| c;;;d, e ||| f", rule) == "a, b, c,d, e, f"


def test_every_line_and_option_comes_up_equally_with_prefix_and_suffix():
    rule = CaptionRule(prefix="P", suffix="S", wildcards=True, variants=4)
    drawn = Counter(variants("{red|blue} {{hat}}\n\nplain", rule))
    assert drawn == {"P red {hat} S": 1, "P blue {hat} S": 1, "P plain S": 2}
    assert len(variants("\n".join(map(str, range(20))), rule)) == 20
