import json
from pathlib import Path

import pytest

from framekiln.core.data.load import fingerprint
from framekiln.core.errors import KilnError
from framekiln.core.paths import ANYWHERE, Roots, clean_path

REFUSED = r"outside the allowed folders \(.*in\): add a root\.$"


@pytest.fixture
def roots(studio):
    studio.picture("in/pics/a.png")
    studio.picture("in_2/a.png", "secret")
    studio.text("in_2/meta.json", json.dumps({"a.png": "secret"}))
    return Roots([studio.root / "in"], "add a root")


def test_paths_are_resolved_and_compared_by_whole_components(studio, roots):
    assert roots.check(studio.root / "in/pics/../new/file") == studio.root / "in/new/file"
    studio.link("in/out", studio.root / "in_2")
    for name in ("in_2", "in/../in_2", "in/out/a.png", "in/out/new", "."):
        with pytest.raises(KilnError, match=REFUSED):
            roots.check(studio.root / name)
    assert ANYWHERE.check(studio.root / "in/out") == studio.root / "in_2"
    assert not Roots([], "add a root").allows(studio.root)


def test_a_link_loop_cannot_hide_a_link_that_leads_out(studio, roots):
    studio.link("in/loop", studio.root / "in/loop")
    studio.link("in/out", studio.root / "in_2")
    assert not roots.allows(studio.root / "in/loop/../out/a.png")


def test_a_root_may_itself_be_a_link(studio, roots):
    studio.link("alias", studio.root / "in")
    assert len(studio.load("alias/pics", roots=Roots([studio.root / "alias"], "add a root")).items) == 1


@pytest.mark.parametrize(("name", "target"), [("b.png", "in_2/a.png"), ("a.png.txt", "in_2/a.txt"), ("folder", "in_2")])
def test_links_inside_a_folder_cannot_lead_out(studio, roots, name, target):
    (studio.root / "in/pics/a.txt").unlink()
    studio.link(f"in/pics/{name}", studio.root / target)
    with pytest.raises(KilnError, match=REFUSED):
        studio.load("in/pics", roots=roots)
    assert studio.load("in/pics", allow_uncaptioned=True).items


@pytest.mark.parametrize("outside", ["../in_2", "{root}/in_2", "out", r"..\in_2"])
@pytest.mark.parametrize(
    "line",
    [
        "image_dir = '{}'",
        "video_directory = '{}'",
        "image_jsonl_file = '{}/meta.json'",
        "image_dir = 'pics'\nmetadata_file = '{}/meta.json'",
        "image_dir = 'pics'\nconditioning_data_dir = '{}'",
        "image_directory = 'pics'\ncache_directory = '{}'",
        "image_jsonl_file = 'rows.jsonl'",
    ],
)
def test_a_config_cannot_lead_out(studio, roots, line, outside):
    outside = outside.format(root=studio.root)
    studio.link("in/out", studio.root / "in_2")
    studio.text("in/rows.jsonl", json.dumps({"image_path": f"{outside}/a.png", "caption": "a"}))
    source = studio.text("in/c.toml", "[[datasets]]\n" + line.format(outside))
    with pytest.raises(KilnError, match=REFUSED):
        studio.load(source, roots=roots)
    before = fingerprint(source, roots)
    studio.picture("in_2/a.png", size=(32, 32))
    assert fingerprint(source, roots) == before


def test_pasted_paths_are_cleaned(studio):
    studio.picture("my set [v2] ü猫/a.png")
    pasted = f' \u202a"{studio.root}/my set [v2] ü猫/" \r\n'.replace("/", "\\")
    assert len(studio.load(clean_path(pasted)).items) == 1
    assert clean_path("'~/it's'") == Path.home() / "it's"


@pytest.mark.parametrize("text", ["", ' "" ', "a\0b", "a\nb", "x" * 5000], ids=range(5))
def test_impossible_paths_are_refused(text):
    with pytest.raises(KilnError):
        clean_path(text)
