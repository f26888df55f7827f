"""The dataset view in ComfyUI's own page, in both of its modes, and the guards of its routes."""

import http.client
import io
import json
import sys
from urllib.parse import quote, urlencode
from zipfile import ZIP_DEFLATED, ZipFile

import psutil
import pytest
from browser import browser
from comfy_server import example, find, node
from kit import pictures
from PIL import Image
from trainer_graph import MARKUP

pytestmark = pytest.mark.host

ONE_NODE = "FramekilnLoraFromFolder"
SAID = "A small shape rests on plain ground."
JSON = {"Content-Type": "application/json"}


def ask(server, route, body=None, headers=JSON, **query):
    """The status, and the reply."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", f"/framekiln/dataset/{route}?{urlencode(query)}", data, headers
    )
    reply = connection.getresponse()
    content = reply.read()
    return reply.status, json.loads(content) if "json" in reply.getheader("Content-Type", "") else content


def upload(server, folder, name, data, **headers):
    fields = {"subfolder": folder.encode(), "name": name.encode(), "image": data}
    parts = [
        b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (k.encode(), v)
        for k, v in fields.items()
    ]
    headers["Content-Type"] = "multipart/form-data; boundary=edge"
    return ask(server, "upload", b"".join(parts) + b"--edge--\r\n", headers)


def zipped(members):
    with ZipFile(data := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def items(server, folder):
    return {item["name"]: item for item in ask(server, "items", folder=folder.name)[1]["items"]}


@pytest.fixture
def folder(server, request):
    return pictures(server.base / "datasets" / request.node.name[5:40].replace("[", "-").strip("]"), 3)


@pytest.fixture
def outside(tmp_path):
    """Has a picture and a caption that must be neither shown nor changed."""
    before = contents(pictures(tmp_path, 1))
    yield tmp_path
    assert contents(tmp_path) == before


def test_no_route_leads_out_by_dots_an_absolute_path_or_a_link(server, folder, outside):
    address = items(server, folder)["0.png"]["file"]
    (folder / "door").symlink_to(outside)
    for name in ("0.png", "0.txt"):
        (folder / f"link{name}").symlink_to(outside / name)
    assert ask(server, "thumbnail", file=address)[0] == 200
    assert "outside the allowed folders" in ask(server, "items", folder=folder.name)[1]["error"]
    root, up = address.partition("/")[0], "../" * len(folder.parts)
    starts = [f"{up}{outside}/", f"{outside}/", f"{folder.name}/door/", f"{folder.name}/link"]
    for start in [f"{root}/{way}" for each in starts for way in (each, quote(each, safe=""))]:
        assert ask(server, "thumbnail", file=f"{start}0.png")[0] == 400, start
        edit = {"file": f"{start}0.txt", "text": "new", "was": (outside / "0.txt").read_text()}
        assert list(ask(server, "captions", {"edits": [edit]})[1]["answers"][0]) == ["error"], start
        assert "error" in ask(server, "left_out", {"edits": [{"file": f"{start}0.png", "out": True}]})[1]["answers"][0]
    for place in (str(outside), f"{up}{outside}", f"{folder.name}/door"):
        assert ask(server, "items", folder=place)[0] == upload(server, place, "new.png", b"1")[0] == 400, place
    for name in (f"{up}{outside}/new.png", f"{outside}/new.png", "door/new.png", "link0.png"):
        assert upload(server, folder.name, name, b"1")[0] == 400, name
    status, reply = upload(server, folder.name, "a.zip", zipped({f"{up}{outside}/new.png": b"1"}))
    assert status == 400 and "leads out" in reply["error"]


def test_only_media_is_shown_and_only_media_and_captions_are_taken(server, folder):
    (folder / "secret.key").write_text("secret")
    (folder / "dressed.mp4").symlink_to(folder / "secret.key")
    start = items(server, folder)["0.png"]["file"].removesuffix("0.png")
    for name in ("secret.key", "dressed.mp4", "0.txt"):
        assert ask(server, "clip", file=start + name)[0] == ask(server, "thumbnail", file=start + name)[0] == 400
    before = contents(folder)
    for name in ("run.py", "page.html", "drawing.svg", "NUL.png", "aux/a.png", ".hidden.png"):
        status, reply = upload(server, folder.name, name, b"1")
        assert status == 400 and name in reply["error"]
    assert contents(folder) == before
    assert upload(server, str(server.base / "output"), "a.png", b"1")[0] == 400


@pytest.mark.parametrize(
    "name", ["..", "../up", "/tmp/a", "CON", "lpt1.txt", " ", "x" * 300], ids=lambda name: name[:9]
)
def test_a_new_folder_lies_in_datasets_and_has_a_name_that_windows_allows(server, name):
    beside = set(server.base.iterdir())
    status, reply = ask(server, "folder", {"name": name})
    assert status == 400 or ("/" in name and (server.base / "datasets" / reply["folder"]).parent.name == "datasets")
    assert set(server.base.iterdir()) == beside


def test_an_upload_that_says_it_is_too_long_is_refused_before_it_is_sent(server, folder):
    before = contents(folder)
    status, reply = upload(server, folder.name, "a.zip", bytes(100_000), **{"Content-Length": str(17 * 1024**3)})
    assert status == 400 and "a.zip is over 17,179,869,184 bytes" in reply["error"]
    status, reply = upload(server, folder.name, "a.zip", zipped({"a.bmp": bytes(70 * 1024**2)}))
    assert status == 400 and "over 100 times its size" in reply["error"] and contents(folder) == before


@pytest.mark.parametrize(
    "header", [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_another_origin_cannot_write(server, folder, header):
    item, before = items(server, folder)["0.png"], contents(folder)
    bodies = {
        "folder": {"name": "from afar"},
        "captions": {"edits": [{"file": item["caption_file"], "text": "new", "was": item["caption"]}]},
        "left_out": {"edits": [{"file": item["file"], "out": True}]},
    }
    assert [ask(server, route, body, JSON | header)[0] for route, body in bodies.items()] == [403] * 3
    assert upload(server, folder.name, "new.png", b"1", **header)[0] == 403
    assert contents(folder) == before and not (folder.parent / "from afar").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on another process's files")
def test_a_write_that_fails_midway_is_told_and_leaves_every_file_whole(server, folder):
    item, before = items(server, folder)["0.png"], contents(folder)
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status, reply = upload(server, folder.name, "new.png", bytes(100_000))
        edit = {"file": item["caption_file"], "text": "long " * 1000, "was": item["caption"]}
        (answer,) = ask(server, "captions", {"edits": [edit]})[1]["answers"]
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert status == 400 and "new.png" in reply["error"] and "0.txt" in answer["error"]
    assert {name: data for name, data in contents(folder).items() if not name.startswith(".previous")} == before


def test_an_edit_runs_the_nodes_again_and_encodes_that_caption_alone(server, folder):
    graph = {
        "1": node("FramekilnLoadModelFolder", folder="tiny-anima"),
        "2": node("FramekilnDataset", model=["1", 0], source=folder.name, resolution=0, frames=0, trigger_word=""),
        "3": node("FramekilnBuildCache", model=["1", 0], dataset=["2", 0]),
        "4": node("PreviewAny", source=["3", 1]),
    }
    caches = server.base / "output" / "framekiln" / "cache"

    def encoded():
        server.run(graph)
        return {(file, file.stat().st_mtime_ns) for file in caches.rglob("*.safetensors")}

    before, item = encoded(), items(server, folder)["1.png"]
    ask(server, "captions", {"edits": [{"file": item["caption_file"], "text": "a red ring", "was": item["caption"]}]})
    ((new, _),) = encoded() - before
    assert "text" in new.parts


@pytest.fixture(scope="module")
def window(server):
    with browser(server) as page:
        yield page


@pytest.fixture
def ui(window):
    window.errors.clear()
    yield window
    for _ in range(window.page.locator(".framekiln-dialog").count()):
        window.page.keyboard.press("Escape")
    assert not window.errors, "\n".join(window.errors)


class View:
    def __init__(self, ui, kind):
        self.page = ui.page
        ui.press(kind, "open dataset")
        self.root = ui.page.locator(".framekiln-dataset")
        self.root.wait_for()

    def press(self, name):
        self.root.get_by_role("button", name=name).first.click()

    def says(self, text):
        self.root.get_by_role("status").filter(has_text=text).wait_for()

    def tile(self, name):
        return self.root.locator("article").filter(has=self.page.get_by_text(name, exact=True))

    def caption(self, name):
        return self.root.get_by_label(f"Caption of {name}", exact=True)

    def names(self):
        return sorted(self.root.locator(".framekiln-name").all_text_contents())

    def drop(self, files):
        script = """files => {
            const dataTransfer = new DataTransfer();
            for (const [name, data] of files) dataTransfer.items.add(new File([Uint8Array.from(data)], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }"""
        self.page.evaluate(script, [(name, list(data)) for name, data in files.items()])

    def pick(self, button, path):
        with self.page.expect_file_chooser() as chooser:
            self.press(button)
        chooser.value.set_files(path)

    def close(self):
        self.page.locator(".framekiln-dataset-dialog").get_by_role("button", name="Close").click()
        self.root.wait_for(state="detached")


def view_of(ui, folder):
    ui.open({"1": node("FramekilnDataset", source=folder.name, resolution=64, frames=0, trigger_word="")})
    return View(ui, "FramekilnDataset")


def run(ui, server):
    before = set(server.call("/history"))
    ui.queue()
    return server.result(server.until(lambda: set(server.call("/history")) - before).pop())


@pytest.mark.parametrize("mode", ["classic", "vue"])
def test_from_a_pile_of_pictures_to_a_lora_in_the_stock_loader(server, ui, tmp_path, mode):
    pile = {name: data for name, data in contents(pictures(tmp_path, 4)).items() if name.endswith(".png")}
    folder = server.base / "datasets" / f"pile {mode}"
    ui.vue_nodes(mode == "vue")
    settings = {"preset": "character", "trigger_word": "ohwx", "existing_captions": "keep"}
    ui.open({"1": node("ProbeSeeingClip"), "2": node("FramekilnCaption", clip=["1", 0], folder="", **settings)})
    view = View(ui, "FramekilnCaption")
    view.drop({f"{folder.name}.zip": zipped(pile)})
    ui.page.get_by_role("button", name="Confirm").click()
    view.says("Added 4 files.")
    view.close()
    run(ui, server)

    graph = example("train_stock_tiny")
    trainer = graph[find(graph, ONE_NODE)]
    trainer["inputs"] |= {"run_name": folder.name, "steps": 2, "batch_size": 1, "preview_prompts": ""}
    ui.open({"1": graph["1"], "2": trainer})
    view = View(ui, ONE_NODE)
    view.root.get_by_label("Folder", exact=True).select_option(folder.name)
    view.root.get_by_text("ohwx", exact=True).wait_for()
    assert view.caption("0.png").input_value() == f"ohwx, {SAID}"
    view.caption("0.png").fill("ohwx, a red disc")
    for key in ("Enter", "Alt+x"):
        ui.page.keyboard.press(key)
    view.tile("1.png").get_by_text("Take back").wait_for()
    view.close()
    assert (folder / "0.txt").read_text() == "ohwx, a red disc" and (folder / "1.png.left-out").exists()

    assert "Skipped files: 1 left out." in run(ui, server)["2"]["text"][0]
    ui.command("Comfy.RefreshNodeDefinitions")
    listed = (
        "name => LiteGraph.createNode('LoraLoaderModelOnly').widgets[0].options.values.some(v => v.startsWith(name))"
    )
    ui.page.wait_for_function(listed, arg=folder.name, polling=200)


def test_markup_stays_text_and_guides_and_warnings_show_with_their_picture(ui, folder):
    name = f"{MARKUP}.png"
    Image.new("RGB", (16, 16), "teal").save(folder / name)
    (folder / name).with_suffix(".txt").write_text(f"</textarea>{MARKUP}")
    Image.new("L", (64, 64), 255).save(folder / "0-masklabel.png")
    (folder / "2.txt").unlink()
    view = view_of(ui, folder)
    view.tile("0.png").locator("figure", has_text="mask").wait_for()
    view.press("Too small for the chosen size")
    assert view.names() == [name] and view.caption(name).input_value() == f"</textarea>{MARKUP}"
    view.tile(name).get_by_title("Enlarge").click()
    ui.page.locator(".framekiln-whole-dialog").get_by_text(name).wait_for()
    ui.page.keyboard.press("Escape")
    view.press("No caption")
    assert view.names() == ["2.png"] and ui.page.evaluate("window.hacked") is None


def test_many_captions_are_changed_with_a_count_first_and_an_undo_that_spares_the_graph(server, ui, folder):
    for number, text in enumerate(["cat, hat", "a catfish, hat", "cat"]):
        (folder / f"{number}.txt").write_text(text)
    view = view_of(ui, folder)
    ui.set("FramekilnDataset", trigger_word="stays")
    ui.checkpoint()

    def on_disk(*texts):
        server.until(lambda: tuple((folder / f"{number}.txt").read_text() for number in range(3)) == texts, 20)

    view.root.get_by_label("Find").fill("cat")
    view.root.get_by_label("Replace with").fill("$& dog")
    view.press("Change 2 captions of 3 shown")
    on_disk("$& dog, hat", "a catfish, hat", "$& dog")
    view.says("Changed 2 captions.")
    view.root.get_by_label("Change to captions").select_option("Remove tag")
    view.root.get_by_label("Tag", exact=True).fill("hat")
    view.tile("1.png").get_by_role("checkbox").click()
    view.press("Change 1 caption of 1 selected")
    on_disk("$& dog, hat", "a catfish", "$& dog")
    view.says("Changed 1 caption.")
    view.press("Undo")
    view.says("Undid the change to 1 caption")
    ui.page.keyboard.press("Control+z")
    on_disk("cat, hat", "a catfish, hat", "cat")
    assert ui.prompt()["1"]["inputs"]["trigger_word"] == "stays"


def test_a_caption_that_another_tab_has_changed_is_replaced_only_when_asked(server, ui, folder):
    view = view_of(ui, folder)
    view.caption("0.png").fill("mine")
    item = items(server, folder)["0.png"]
    ask(server, "captions", {"edits": [{"file": item["caption_file"], "text": "theirs", "was": item["caption"]}]})
    view.caption("0.png").press("Enter")
    view.root.get_by_text("it has changed on disk to: theirs").wait_for()
    assert (folder / "0.txt").read_text() == "theirs" and view.caption("0.png").input_value() == "mine"
    view.press("Save mine")
    server.until(lambda: (folder / "0.txt").read_text() == "mine", 20)


def test_files_and_a_folder_are_added_and_none_is_replaced_without_asking(ui, folder, tmp_path):
    before, more = contents(folder), pictures(tmp_path / "more", 2, (80, 80))
    view = view_of(ui, folder)
    view.tile("0.png").wait_for()
    view.pick("Add a folder", more)
    view.says("Added 4 files.")
    for answer, said in (("Cancel", "Added 0 files, 1 not replaced."), ("Overwrite", "Added 1 file.")):
        assert (folder / "0.png").read_bytes() == before["0.png"]
        view.pick("Add files", more / "0.png")
        ui.page.get_by_role("button", name=answer).click()
        view.says(said)
    assert (folder / "0.png").read_bytes() == (folder / "more" / "0.png").read_bytes() == (more / "0.png").read_bytes()
    assert (folder / ".previous" / "0-001.png.bak").read_bytes() == before["0.png"]
