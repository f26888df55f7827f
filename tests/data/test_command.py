"""The dataset command, and what any command prints."""

import os
import sys

import pytest

from framekiln.core.cli import dataset as dataset_command
from framekiln.core.cli.main import main
from framekiln.core.settings.cache import default_name

HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b1m\r\u202e"
any_name = pytest.mark.skipif(sys.platform != "linux", reason="needs file names of any bytes")


@pytest.fixture
def run(capsys):
    def run(source, *flags):
        try:
            status = main(["dataset", str(source), "--model", "tiny-anima", *map(str, flags)])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def is_plain(text):
    return text.replace("\n", "").isprintable()


@any_name
def test_file_names_reach_the_terminal_as_text(studio, run):
    studio.text(f"{HOSTILE}bad\nforged.png", b"x")
    status, error = run(studio.root)
    assert status == 2 and is_plain(error) and r"\x1b[2J" in error
    studio.picture("good.png")
    status, report = run(studio.root)
    assert status == 0 and is_plain(report) and r"bad\nforged.png" in report


def test_usage_errors_and_lines_printed_on_the_way_are_text_too(studio, run, monkeypatch):
    status, usage = run(studio.root, HOSTILE)
    assert status == 2 and is_plain(usage)

    def chatty(args, progress):
        print(HOSTILE)
        return dataset_command.CommandResult("", {})

    monkeypatch.setattr(dataset_command, "run", chatty)
    status, printed = run(studio.root)
    assert r"\x1b[2J" in printed and is_plain(printed)


@any_name
def test_a_folder_name_that_is_not_utf8_gives_a_caption_that_can_be_encoded(studio):
    studio.picture("5_x/a.png", None).parent.rename(studio.root / os.fsdecode(b"5_caf\xe9"))
    dataset = studio.load()
    assert dataset.items[0].variants == ("caf?",) and studio.warned(dataset, "not UTF-8", "5_caf?")


def test_links_to_themselves_are_one_sentence(studio, run):
    studio.picture("a.png")
    studio.link("loop", "loop")
    assert default_name(studio.root / "loop").startswith("loop-")
    for arguments in ([studio.root / "loop"], [studio.root, "--sheet", studio.root / "loop/sheet.png"]):
        status, said = run(*arguments)
        assert status == 2 and "loop" in said and said.count("\n") == 1
    assert "link" in run(studio.root / "loop")[1]


@pytest.mark.parametrize("name", ["a.png", "a.txt", "tiny.png"])
def test_the_sheet_replaces_no_file_of_the_dataset(studio, run, name):
    studio.picture("a.png")
    studio.picture("tiny.png", size=(8, 8))
    before = (studio.root / name).read_bytes()
    assert run(studio.root, "--sheet", studio.root / name)[0] == 2
    assert (studio.root / name).read_bytes() == before
