"""The smallest workflow around Train LoRA."""

from comfy_server import node

from framekiln.core.demo.lessons import NEW_SHAPE
from framekiln.core.train.run.folder import Run

TRAINER = "FramekilnTrainLora"
MARKUP = "<img src=x onerror=window.hacked=1>"


def trainer_graphs(server):
    """Writes a dataset, and returns a function from Train LoRA's inputs to a graph."""
    folder = server.base / "datasets" / "trainer-rings"
    NEW_SHAPE.write_dataset(folder, 8)
    (folder / f"{MARKUP}.png").write_bytes(b"not a picture")
    min(folder.glob("*.txt")).write_text(f"a red ring {MARKUP}")

    def make(**settings):
        settings = {"rank": 4, "learning_rate": 0, "gradient_checkpointing": False, "preview_steps": 2} | settings
        data = {"source": folder.name, "resolution": 0, "frames": 0, "trigger_word": "", "validation_split": 0.25}
        return {
            "1": node("FramekilnLoadModelFolder", folder="tiny-anima"),
            "2": node("FramekilnDataset", model=["1", 0], **data),
            "3": node("FramekilnBuildCache", model=["1", 0], dataset=["2", 0]),
            "4": node(TRAINER, model=["1", 0], cache=["3", 0], **settings),
        }

    return make


def run_of(server, name):
    return Run(server.base / "output" / "loras" / name)


def steps_logged(run):
    return [event["step"] for event in run.events() if event["event"] == "step"]
