"""ComfyUI's own page in headless Chromium, on a `Server` from comfy_server.py."""

import shutil
from contextlib import contextmanager

import pytest

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_PATIENCE_MS = 120_000
_HOST_START_UP_ERROR = "ComfyApp graph accessed before initialization"
_NODE = "app.graph.nodes.find(node => node.type === k || String(node.id) === k)"


class Page:
    """`page` is Playwright's. `errors` collects uncaught exceptions and console errors."""

    def __init__(self, page, url):
        self.page, self.url, self.errors = page, url, []
        page.set_default_timeout(_PATIENCE_MS)
        page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        page.on("console", self._note)

    def _note(self, message):
        """Passes over what ComfyUI logs by itself: user files that don't exist yet, and blocked model downloads."""
        source = message.location.get("url", "")
        ours = "framekiln" in source.lower() or "/view?" in source
        absent = message.text.startswith("Failed to load resource") and not ours
        hosts_own = absent or "missingModelDownload" in source or message.text == _HOST_START_UP_ERROR
        if message.type == "error" and not hosts_own:
            self.errors.append(f"{message.text} ({source})")

    def load(self):
        """Also reloads."""
        self.page.goto(self.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        self.page.wait_for_function("!window.app.extensionManager.spinner")

    def open(self, workflow):
        """In a new tab, in the page's format or the API's. Returns the node types that the page does not know."""
        before = self.tab
        script = "w => app.loadGraphData(w)" if "nodes" in workflow else "w => app.loadApiJson(w, 'test')"
        self.page.evaluate(f"async w => {{ await ({script})(w); }}", workflow)
        self.page.wait_for_function("tab => app.extensionManager.workflow.activeWorkflow.path !== tab", arg=before)
        kinds = (
            [entry["type"] for entry in workflow["nodes"]]
            if "nodes" in workflow
            else [entry["class_type"] for entry in workflow.values()]
        )
        return self.page.evaluate("kinds => kinds.filter(kind => !LiteGraph.registered_node_types[kind])", kinds)

    def on_node(self, kind, script, value=None):
        """Evaluates `(node, value) => ...` on the first node of this type, or on the node with this id."""
        return self.page.evaluate(f"([k, v]) => ({script})({_NODE}, v)", [kind, value])

    def view(self, kind, name):
        """A locator for a node's `panel` or `report`, once that is in the page. An undo or a reload outdates it."""
        self.frame()
        mark = f"""([k, name]) => {{
            const view = {_NODE}?.widgets?.find(widget => widget.name === `framekiln_${{name}}`)?.element;
            return view?.checkVisibility() && (view.dataset.test ??= LiteGraph.uuidv4());
        }}"""
        found = self.page.wait_for_function(mark, arg=[kind, name], polling=50).json_value()
        return self.page.locator(f'[data-test="{found}"]')

    def set(self, kind, **values):
        script = """(node, values) => Object.entries(values).forEach(([name, value]) => {
            const widget = node.widgets.find(w => w.name === name);
            widget.value = value;
            widget.callback?.(value);
        })"""
        self.on_node(kind, script, values)

    def type(self, kind, name, text):
        """Into a number widget, as a user does. Returns what the widget then shows."""
        self._settle(kind)
        if self.vue:
            view = self._vue_node(kind)
            field = view.locator(".lg-node-widget", has_text=name).locator("input")
        else:
            self._click_widget(kind, name)
            field = self.page.locator(".graphdialog input")
        field.fill(text)
        field.press("Enter")
        self._settle(kind)
        drawn = "(node, name) => node.widgets.find(widget => widget.name === name)._displayValue"
        return field.input_value() if self.vue else self.on_node(kind, drawn, name)

    def press(self, kind, label):
        """A node's button."""
        self._settle(kind)
        if self.vue:
            self._vue_node(kind).get_by_role("button", name=label).click()
        else:
            self._click_widget(kind, label)

    def _click_widget(self, kind, name):
        centre = """(node, name) => {
            const { y } = node.widgets.find(widget => [widget.name, widget.label].includes(name));
            const { scale, offset } = app.canvas.ds, { left, top } = app.canvas.canvas.getBoundingClientRect();
            const [across, down] = [node.pos[0] + node.size[0] / 2, node.pos[1] + y + 10];
            return [left + (across + offset[0]) * scale, top + (down + offset[1]) * scale];
        }"""
        self.page.mouse.click(*self.on_node(kind, centre, name))

    def labels(self, kind):
        """Of a node's widgets, as they are drawn."""
        if self.vue:
            view = self._vue_node(kind)
            return view.get_by_test_id("widget-layout-field-label").all_inner_texts()
        return self.on_node(kind, "node => node.widgets.filter(w => node.isWidgetVisible(w)).map(w => w.displayName)")

    @property
    def tab(self):
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.path")

    def switch_to(self, tab):
        script = """async path => {
            const tab = app.extensionManager.workflow.getWorkflowByPath(path);
            if (!tab.isLoaded) await tab.load();
            await app.loadGraphData(JSON.parse(JSON.stringify(tab.activeState)), true, true, tab);
        }"""
        self.page.evaluate(script, tab)

    def checkpoint(self):
        """Ends an undo step, as letting go of the mouse does."""
        self.page.evaluate("window.dispatchEvent(new MouseEvent('mouseup'))")

    def prompt(self):
        """The open workflow as the page would queue it."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def queue(self):
        self.command("Comfy.QueuePrompt")

    def cancel(self):
        self.command("Comfy.Interrupt")

    def frame(self, kind=None):
        """Fills the window with the first node of this type, or with the whole workflow."""
        script = """kind => {
            const nodes = app.graph.nodes.filter(node => !kind || node.type === kind || String(node.id) === kind);
            const [left, top] = [0, 1].map(i => Math.min(...nodes.map(node => node.pos[i])));
            const [right, bottom] = [0, 1].map(i => Math.max(...nodes.map(node => node.pos[i] + node.size[i])));
            const scale = Math.min(1.5, (innerWidth - 160) / (right - left), (innerHeight - 200) / (bottom - top));
            Object.assign(app.canvas.ds, { scale, offset: [110 / scale - left, 150 / scale - top] });
            app.canvas.draw(true, true);
        }"""
        self.page.evaluate(script, kind)

    @property
    def vue(self):
        return self.page.evaluate("LiteGraph.vueNodesMode")

    def vue_nodes(self, on):
        """Chooses between Vue's nodes and the classic canvas."""
        self.page.evaluate("on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)", on)
        self.page.wait_for_function("on => LiteGraph.vueNodesMode === on", arg=on)

    def _vue_node(self, kind):
        number = self.on_node(kind, "node => node.id")
        return self.page.locator(f'.lg-node[data-node-id="{number}"]')

    def _settle(self, kind=None):
        self.frame(kind)
        for _ in range(3):
            self.page.evaluate("() => new Promise(requestAnimationFrame)")

    def boxes(self):
        """Each node's left, top, right and bottom as it is drawn, by its id."""
        self._settle()
        script = """() => Object.fromEntries(app.graph.nodes.map(node => {
            const box = LiteGraph.vueNodesMode
                ? document.querySelector(`.lg-node[data-node-id="${node.id}"]`).getBoundingClientRect()
                : new DOMRect(...node.getBounding());
            return [node.id, [box.left, box.top, box.right, box.bottom]];
        }))"""
        return self.page.evaluate(script)

    def shown_inputs(self, kind):
        """The names of those inputs of the first node of this type that a user can see."""
        self._settle(kind)
        vue = """node => {
            const view = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
            return [...view.querySelectorAll(".lg-slot--input, .lg-node-widget")]
                .flatMap(part => part.innerText.split(/\\s+/));
        }"""
        classic = """node => {
            const pen = document.createElement("canvas").getContext("2d"), texts = [];
            pen.fillText = text => pen.textAlign === "left" && texts.push(text);
            node.drawSlots(pen, { colorContext: app.canvas.colourGetter, editorAlpha: 1 });
            return [...texts, ...node.widgets.filter(w => node.isWidgetVisible(w)).map(w => w.name)];
        }"""
        names = self.on_node(kind, "node => node.inputs.map(input => input.name)")
        return set(names) & set(self.on_node(kind, vue if self.vue else classic))

    def toggle_advanced(self, kind):
        if self.vue:
            self._vue_node(kind).get_by_test_id("advanced-inputs-button").dispatch_event("click")
        else:
            self.on_node(kind, "node => node.widgets.find(w => w.name === 'framekiln_advanced').callback()")

    def show_only_nodes(self):
        """For pictures: no menus or notices, and text at any zoom."""
        shown = "#graph-canvas, .dom-widget, .dom-widget * { visibility: visible !important }"
        self.page.add_style_tag(content=f"body * {{ visibility: hidden !important }} {shown}")
        self.page.evaluate("Object.assign(app.canvas, { show_info: false, min_font_size_for_lod: 0 }) && null")

    def screenshot(self, path, kind=None):
        self.frame(kind)
        self.page.wait_for_timeout(500)
        self.page.screenshot(path=path)


@contextmanager
def browser(server, size=(1500, 1000)):
    """A loaded `Page`. Skips the test where Chromium or Playwright is missing."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("no chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    server.call("/settings", {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False})
    with playwright.sync_playwright() as driver:
        window = driver.chromium.launch(executable_path=chromium, args=_FLAGS)
        try:
            page = Page(window.new_page(viewport={"width": size[0], "height": size[1]}), server.url)
            page.load()
            yield page
        finally:
            window.close()
