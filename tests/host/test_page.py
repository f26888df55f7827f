"""Panels and reports in ComfyUI's own page, in both of its modes, and the routes behind them."""

import json
import math
import shutil
import urllib.error
from dataclasses import dataclass

import pytest
from browser import browser
from comfy_server import Failure, example, find, node
from kit import pictures
from trainer_graph import MARKUP, TRAINER, run_of, steps_logged, trainer_graphs

pytestmark = pytest.mark.host

DATASET = "FramekilnDataset"
QUICK = {"blocks": "0", "preview_steps": 1}
ENDLESS = 100_000


@pytest.fixture(scope="module")
def graph(server):
    make = trainer_graphs(server)
    yield lambda **settings: make(**QUICK | settings)
    server.cancel()


@pytest.fixture(scope="module")
def window(server):
    with browser(server) as page:
        yield page


@pytest.fixture(scope="module", params=["classic", "vue"])
def mode(request, window):
    window.vue_nodes(request.param == "vue")
    return request.param


@pytest.fixture
def ui(window, server):
    window.errors.clear()
    yield window
    server.cancel()
    assert not window.errors, "\n".join(window.errors)


@dataclass
class Panel:
    ui: object
    node: str = TRAINER

    def part(self, selector):
        return self.ui.view(self.node, "panel").locator(selector)

    def shows(self, **texts):
        for name, text in texts.items():
            self.part(f".framekiln-{name}").filter(has_text=text).wait_for()
        return True

    def title(self):
        return self.part(".framekiln-title").text_content()

    def step(self):
        return int(self.part(".framekiln-step").text_content().split()[0])

    def draws(self, steps):
        """Past 400 steps, each point is the mean of several."""
        return len(self.part("polyline.loss").get_attribute("points").split()) == math.ceil(
            steps / math.ceil(steps / 400)
        )

    def press(self, name):
        self.part("button").filter(has_text=name).click()

    def previews(self, step):
        """Each picture's caption and width, once they have arrived."""
        self.part("label").get_by_text(f"step {step}").wait_for()
        script = """figures => Promise.all(figures.map(async figure => {
            const image = figure.querySelector("img");
            await image.decode();
            return [figure.lastChild.textContent, image.naturalWidth];
        }))"""
        return self.part("figure").evaluate_all(script)


def report(ui, kind, text):
    """What is not folded away, once it holds `text`."""
    summary = ui.view(kind, "report").locator(".framekiln-summary", has_text=text)
    return summary.text_content()


def run(ui, server):
    """Queues the open workflow, and waits for the job's end."""
    before = len(server.call("/history"))
    ui.queue()
    server.until(lambda: len(server.call("/history")) > before)


def hold_the_queue(server):
    (sign := server.base / "output" / "waiting.pt").unlink(missing_ok=True)
    server.queue({"1": node("ProbeWait")})
    server.until(sign.exists)


def sheet(ui):
    return ui.on_node(DATASET, "node => app.nodeOutputs[node.id]?.images?.[0].filename")


def steer(server, action, body, **headers):
    """The status, and the reply."""
    headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): text for name, text in headers.items()}
    try:
        return 200, json.loads(server.fetch(f"/framekiln/run/{action}", body, headers))
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_a_run_is_followed_and_steered_through_an_undo_a_cancel_and_a_reload(server, graph, ui, mode):
    name = f"<b>{mode}</b> &amp; {MARKUP}"
    folder = run_of(server, name.translate({ord(sign): ord(sign) + 0xFEE0 for sign in "<>/"}))
    workflow = graph(run_name=name, steps=ENDLESS, save_every=0, preview_prompts=f"a red ring\n{MARKUP}")
    ui.open(workflow | {"5": node("PreviewImage", images=["4", 2])})
    panel = Panel(ui)
    assert panel.shows(status="not started")
    few = {"model", "cache", "run_name", "steps", "rank", "learning_rate", "task", "preview_prompts", "on_change"}
    assert ui.shown_inputs(TRAINER) == few
    queued = ui.prompt()
    hold_the_queue(server)
    ui.queue()
    assert panel.shows(status="queued")
    watch = """status => new MutationObserver(() => seen.push(status.textContent))
        .observe(status, { childList: true }, window.seen = [])"""
    panel.part(".framekiln-status").evaluate(watch)
    server.cancel()
    assert panel.shows(status="training", speed="step", ram="GB")
    assert "not started" not in ui.page.evaluate("seen")
    assert MARKUP in report(ui, DATASET, "Skipped")

    ui.checkpoint()
    ui.set(TRAINER, seed=5)
    ui.checkpoint()
    ui.command("Comfy.Undo")
    before = panel.step()
    server.until(lambda: panel.step() > before)
    assert ui.prompt() == queued, "the page's own widgets don't shift the saved values"
    assert report(ui, DATASET, "Skipped")

    panel.press("Save now")
    assert panel.shows(answer="saved step")
    assert panel.part(".framekiln-answer").text_content() == f"saved step {folder.checkpoints()[-1]}"
    panel.press("Preview now")
    asked = server.until(lambda: [each["step"] for each in folder.events() if each["event"] == "preview"][3:])[0]
    server.until(lambda: panel.previews(asked) == [["a red ring", 64], [MARKUP, 64]])

    ui.cancel()
    assert panel.shows(status="cancelled")
    stopped = folder.saved_step()
    assert panel.shows(step=f"{stopped} of")
    assert panel.draws(stopped) and not panel.part(".framekiln-steering").is_visible()
    ui.queue()
    server.until(lambda: steps_logged(folder)[-1] > stopped)
    picture = sheet(ui)
    ui.load()
    assert panel.shows(status="training") and panel.title() == name
    assert report(ui, DATASET, "Skipped") and server.until(lambda: sheet(ui)) == picture
    panel.press("Finish here")
    assert panel.shows(status="finished early")
    end = folder.saved_step()
    assert f"{end} steps; the LoRA is" in report(ui, TRAINER, f"Continued from step {stopped}.")
    assert steps_logged(folder) == list(range(1, end + 1)) and panel.draws(end)
    assert server.result(list(server.call("/history"))[-1])["5"]["images"], "the rest of the graph has run"

    panel.part("select").select_option(label=MARKUP)
    captions = [caption.removesuffix(" (best)") for caption, _ in panel.previews(end)]
    assert captions == [f"step {step}" for step in (0, asked, end)]
    panel.press("‹")
    assert panel.part("[aria-current] img").get_attribute("src").count(f"step-{asked:06}-1.png")
    assert panel.shows(verdict="Best: best.safetensors") and panel.part("circle.best").count() == 1
    assert ui.page.evaluate("window.hacked") is None


def test_each_node_shows_its_own_run_and_each_tab_its_own_reports(server, graph, ui, mode):
    name = f"twins {mode}"
    twins, other = graph(run_name=name, steps=2), graph(run_name=name, steps=3)
    other["2"]["inputs"]["trigger_word"] = "other"
    twins |= {"12": other["2"], "13": node("FramekilnBuildCache", model=["1", 0], dataset=["12", 0])}
    twins["14"] = node(TRAINER, **other["4"]["inputs"] | {"cache": ["13", 0]})
    linked = graph(run_name=["9", 0], steps=1) | {"9": node("PrimitiveString", value=f"linked {mode}")}
    ui.open(linked)
    ui.page.evaluate("app.nodeOutputs = {}")  # The host's import keeps the last tab's.
    elsewhere, panel = ui.tab, Panel(ui)
    ui.open({"nodes": [], "links": []})  # ComfyUI 0.30 may write an imported API graph into the tab before it too.
    ui.open(twins)
    home = ui.tab

    hold_the_queue(server)
    ui.queue()
    assert Panel(ui, "4").shows(status="queued")
    ui.switch_to(elsewhere)
    assert ui.prompt().keys() == linked.keys()
    server.cancel()
    server.until(lambda: not server.call("/prompt")["exec_info"]["queue_remaining"])
    assert panel.shows(status="not started") and panel.title() == ""
    assert sheet(ui) is None and not ui.page.locator(".framekiln-report").count()
    run(ui, server)
    assert panel.shows(status="finished", title=f"linked {mode}", step="1 of 1")

    def each_has_its_own():
        panels = {steps: Panel(ui, key) for key, steps in (("4", 2), ("14", 3))}
        for steps, each in panels.items():
            assert each.shows(status="finished", step=f"{steps} of {steps}")
            assert f"the LoRA is {each.title()}/" in report(ui, each.node, f"{steps} steps")
        return {each.title() for each in panels.values()} == {name, f"{name}-2"} and server.until(lambda: sheet(ui))

    ui.switch_to(home)
    assert each_has_its_own()
    saved = ui.page.evaluate("app.rootGraph.serialize()")
    ui.open(saved)
    assert Panel(ui, "14").shows(found="has not trained"), "a second tab of one file is another workflow"
    assert Panel(ui, "14").title() == name, "a name does not stand for the runs that are numbered after it"
    ui.switch_to(home)
    ui.load()
    assert each_has_its_own()

    ui.set("4", run_name=f"{name}-2 by hand")
    assert Panel(ui, "4").shows(status="not started") and report(ui, "4", "No report yet")


def test_a_changed_run_says_what_became_of_it(server, graph, ui, mode):
    name, panel = f"changed {mode}", Panel(ui)
    ui.open(graph(run_name=name, steps=2, on_change="continue"))
    run(ui, server)
    assert panel.shows(status="finished", hint="the node has no preview prompt")
    ui.set(TRAINER, steps=4, learning_rate=5e-5, preview_prompts="a red ring")
    run(ui, server)
    assert panel.shows(step="4 of 4", change="learning_rate") and panel.previews(4) == [["a red ring", 64]]
    assert "Step 2" in panel.part("g.change title").text_content()

    ui.set(TRAINER, preview_width=32)
    run(ui, server)
    server.until(lambda: panel.previews(4) == [["a red ring", 32]])
    ui.set(TRAINER, preview_prompts="a blue ring")
    run(ui, server)
    server.until(lambda: panel.previews(4) == [["a blue ring", 32]])

    ui.set(TRAINER, rank=2, on_change="refuse")
    run(ui, server)
    assert panel.shows(status="failed") and "4 steps" not in report(ui, TRAINER, "rank 4 (now 2)")
    ui.page.keyboard.press("Escape")
    ui.set(TRAINER, steps=1, on_change="fork", preview_prompts="")
    run(ui, server)
    assert panel.shows(title=f"{name}-2", status="finished", change="rank 4 (now 2)")

    shutil.rmtree(run_of(server, name).folder)
    ui.set(TRAINER, steps=2)
    run(ui, server)
    assert panel.shows(title=f"{name}-2", step="2 of 2") and report(ui, TRAINER, "Continued from step 1")
    shutil.rmtree(run_of(server, f"{name}-2").folder)
    server.run({"1": graph()["1"], "2": graph()["2"]})
    assert panel.shows(status="its folder is gone")
    ui.errors[:] = [error for error in ui.errors if "rank 4 (now 2)" not in error]


def test_numbers_stay_as_typed_and_a_zero_says_what_it_became(server, graph, ui, mode):
    sizes = {"width": 0, "height": 32, "frames": 0, "steps": 1, "cfg": 0, "seed": 1}
    workflow = graph(run_name=f"numbers {mode}", steps=1, rank=0)
    workflow["6"] = node("FramekilnSampler", model=["4", 0], prompt="a ring", negative="", **sizes)
    ui.open(workflow | {"7": node("PreviewImage", images=["6", 0])})
    server.until(lambda: "learning_rate (0 = auto)" in ui.labels(TRAINER))
    for typed in ("1.25e-5", "4e-7", "0"):
        assert float(ui.type(TRAINER, "learning_rate", typed)) == float(typed)
        assert ui.prompt()["4"]["inputs"]["learning_rate"] == float(typed)
    run(ui, server)
    used = run_of(server, f"numbers {mode}").recorded()["settings"]
    rank, rate = used["rank"], used["learning_rate"]
    lines = report(ui, TRAINER, "Defaults").splitlines()
    assert lines[-1].startswith(f"Defaults: rank {rank}, alpha {used['alpha']:g}, learning_rate {rate:g}")
    assert {f"rank (0 = {rank})", f"learning_rate (0 = {rate:g})"} <= set(ui.labels(TRAINER))
    assert report(ui, "6", "width 64") and {"width (0 = 64)", "height"} <= set(ui.labels("6"))

    view = ui.view(TRAINER, "report")
    assert not view.get_by_text("optimizer: adamw").is_visible()
    server.until(lambda: view.evaluate("box => box.scrollHeight <= box.clientHeight"))
    view.locator("summary").click()
    assert view.get_by_text("optimizer: adamw").is_visible()


def test_magcache_on_a_stock_model_reports_until_it_is_bypassed(server, ui, mode):
    workflow = example("train_stock_tiny")
    key = find(workflow, "FramekilnLoraFromFolder")
    settings = {"method": "forecast", "preset": "balanced", "budget": 0}
    workflow[key] = node("FramekilnMagCache", model=workflow[key]["inputs"]["model"], **settings)
    workflow[find(workflow, "KSampler")]["inputs"] |= {"steps": 4, "cfg": 1}
    ui.open(workflow)
    run(ui, server)
    assert report(ui, key, "forecast")
    ui.on_node(key, "node => { node.mode = 4 }")
    assert report(ui, key, "Bypassed") == "Bypassed."


def test_magcache_shows_its_comparison_also_after_a_reload(server, ui, mode):
    workflow = example("train_stock_tiny")
    key = find(workflow, "FramekilnLoraFromFolder")
    loaded = {name: workflow[key]["inputs"][name] for name in ("model", "vae")}
    workflow[key] = node("FramekilnMagCache", **loaded, method="adaptive", preset="balanced", budget=0, compare=True)
    workflow[find(workflow, "KSampler")]["inputs"] |= {"steps": 20, "cfg": 1, "seed": int(ui.vue)}
    ui.open(workflow)
    run(ui, server)
    for _ in range(2):
        assert "Just 10 steps" in report(ui, key, "dB closer to the full run")
        ui.page.wait_for_function("key => app.nodeOutputs[key]?.images?.length === 1", arg=key)
        ui.load()
    del workflow[key]["inputs"]["vae"]
    with pytest.raises(Failure, match="connect the model's VAE"):
        server.run(workflow)


def test_a_long_report_leads_with_its_faults_and_scrolls(server, graph, ui, mode):
    folder = pictures(server.base / "datasets" / f"long {mode}", 2)
    for number in range(100):
        (folder / f"broken {number}.png").write_bytes(b"not a picture %d" % number)
    workflow = {key: graph()[key] for key in "12"}
    workflow["2"]["inputs"] |= {"source": folder.name, "validation_split": 0}
    ui.open(workflow)
    run(ui, server)
    text = report(ui, DATASET, "broken 99.png")
    assert text.index("Skipped") < text.index("Buckets")
    view = ui.view(DATASET, "report")
    server.until(lambda: view.evaluate("box => box.clientHeight") >= 230)
    assert view.evaluate("box => box.clientHeight < 400 && box.scrollHeight > 1400")
    assert ui.on_node(DATASET, "node => node.size[1]") < 1000


def test_a_panel_that_grows_adds_no_step_to_undo(server, graph, ui, mode):
    server.run(graph(run_name="tall", steps=1, preview_prompts="a red ring"))
    ui.open(graph(run_name="short", steps=1))
    panel, height = Panel(ui), "node => node.size[1]"
    assert panel.shows(status="not started")
    before = ui.on_node(TRAINER, height)
    ui.set(TRAINER, run_name="tall")
    ui.checkpoint()
    assert panel.previews(1)
    server.until(lambda: ui.on_node(TRAINER, height) > before + 100)
    ui.page.wait_for_timeout(500)
    ui.checkpoint()
    ui.command("Comfy.Undo")
    assert ui.prompt()["4"]["inputs"]["run_name"] == "short" and panel.shows(title="short", status="not started")


def test_the_routes_steer_only_the_run_in_progress_and_only_for_its_own_origin(server, graph):
    server.run(graph(run_name="over", steps=1))
    job, folder = server.queue(graph(run_name="steered", steps=ENDLESS, save_every=0)), run_of(server, "steered")
    server.until(lambda: steps_logged(folder))
    over, live = (server.call(f"/framekiln/run?run={name}") for name in ("over", "steered"))
    assert (over["training"], over["busy"], live["training"]) == (False, True, True)
    own = {"id": live["id"]}
    assert steer(server, "finish", {"id": over["id"]})[0] == steer(server, "preview", own)[0] == 409
    assert {steer(server, "finish", body)[0] for body in ({}, [], {"id": 1})} == {400}
    assert steer(server, "finish", own, Content_Type="text/plain")[0] == 400
    # The first two pass the host's own check. The names are only headers, of requests to this server.
    for headers in ({"Sec_Fetch_Site": "same-site"}, {"Origin": "http://127.0.0.1"}, {"Origin": "null"}):
        assert steer(server, "finish", own, **headers)[0] == 403
    assert steer(server, "save", own, Origin=server.url)[0] == 200
    (saved,) = server.until(folder.checkpoints)
    server.until(lambda: steps_logged(folder)[-1] > saved + 1)
    assert steer(server, "finish", own)[0] == 200
    assert server.result(job)["4"]["lora"] == [str(folder.lora)]
    assert steer(server, "save", own)[0] == 409

    folder.folder.rename(folder.folder.with_name("renamed"))
    assert server.call(f"/framekiln/run?id={live['id']}&run=steered")["run"] == "renamed"
    assert server.call("/framekiln/run?id=unknown&run=over")["gone"]


def test_the_panel_is_right_whichever_comes_first_of_the_log_and_the_messages(server, graph, ui):
    server.run(graph(run_name="order", steps=6, save_every=3, preview_prompts="a red ring"))
    log = server.call("/framekiln/run?run=order")
    log["high_losses"] = [{"name": MARKUP, "reason": "2.4 times the others'"}]
    events, held, panel = log["events"], [], Panel(ui)
    early, late = ([event for event in events if (event["step"] > 3) == side] for side in (False, True))

    def announce(name, events):
        send = "detail => app.api.dispatchEvent(new CustomEvent('framekiln.train', { detail }))"
        messages = [{"name": name, "run": name, "id": log["id"], "event": event} for event in events]
        ui.page.evaluate(f"messages => messages.forEach({send})", messages)

    def ask_for(name):
        """Its log is held back until `answer`."""
        held.clear()
        ui.set(TRAINER, run_name=name)
        server.until(lambda: ui.page.wait_for_timeout(20) or any(each.request.url.endswith(name) for each in held))

    def answer(name, **response):
        next(each for each in held if each.request.url.endswith(name)).fulfill(**response)

    def shows_the_whole_run():
        return panel.shows(step="6 of 6", status="finished") and panel.draws(6)

    ui.open(graph(run_name="order", steps=6))
    ui.page.route("**/framekiln/run?run=order*", lambda route: held.append(route))
    ui.page.route("**/view?*order_*", lambda route: route.fulfill(path=run_of(server, "order").preview(6, 0, ".png")))
    unfinished = log | {"events": events[:-1], "training": True}

    ask_for("order_a")
    announce("order_a", late)
    answer("order_a", json=unfinished | {"run": "order_a"})
    assert panel.shows(suspect=f"High loss on {MARKUP}: 2.4 times") and shows_the_whole_run(), "the messages came first"

    ask_for("order_b")
    answer("order_b", json=unfinished | {"run": "order_b"})
    assert panel.shows(status="training")
    announce("order_b", late)
    assert shows_the_whole_run(), "the log came first, and holds what the messages repeat"

    ask_for("order_c")
    announce("order_c", early)
    answer("order_c", body="not the log")
    announce("order_c", [*late[:2], events[0] | {"step": 3}, *late])
    assert shows_the_whole_run(), "the log cannot be read, and a start takes back the steps that were not saved"
    ui.page.unroute_all(behavior="ignoreErrors")


def test_a_crashed_run_is_not_shown_as_training(server, graph, ui):
    ui.open(graph(run_name="crashed", steps=ENDLESS))
    panel = Panel(ui)
    ui.queue()
    assert panel.shows(status="training", left="")
    with server.crashed():
        assert panel.shows(status="no connection") and not panel.part(".framekiln-left").count()
        assert not panel.part(".framekiln-steering").is_visible()
    hold_the_queue(server)
    for vue in (True, False):
        ui.vue_nodes(vue)
        assert panel.shows(status="stopped", title="crashed") and not panel.part(".framekiln-left").count()
        assert report(ui, DATASET, "Skipped")
    ui.errors[:] = [error for error in ui.errors if not any(sign in error for sign in ("ERR_CONN", "Failed to fetch"))]
