"""What a captioner is asked. A LoRA ties to its trigger word whatever the captions leave unsaid."""

from ..settings.caption import CaptionSettings

_PRESETS = {
    "character": (
        "Call the main character only by a plain noun, such as a woman, a man or a dog. Give their pose, action, "
        "expression and clothes, then the setting, the light and the framing. Leave out what always stays the same "
        "about them: name, face, eyes, hair, skin, fur, build and age."
    ),
    "style": (
        "Tell only what is depicted: who or what is there, what they do, where they are and how they are arranged. "
        "Leave out how it was made and how it looks as a work: medium, technique, artist, palette, texture and mood. "
        "Never call it a painting, a drawing, a render or a photograph."
    ),
    "description": (
        "Give the medium, the subjects with their looks and actions, the setting, the light and the framing. "
        "Quote any writing that can be read."
    ),
}
_FRAMES = "These {count} frames come from one video clip, in order."
_MOTION = "Say what moves and how the camera moves. Treat it as one scene, and never mention frames."
_FORM = (
    "Answer with the caption alone: two to four plain English sentences in one paragraph, with no heading, list or "
    "remark. Begin with the subject itself, and state only what can be seen."
)


def instruction_for(settings: CaptionSettings, frames: int, regularisation: bool) -> str:
    """Regularisation pictures teach nothing, so their captions leave nothing out."""
    moving = frames > 1
    parts = [_FRAMES.format(count=frames)] * moving
    if own := settings.instruction.strip():
        return " ".join([*parts, own])
    preset = _PRESETS["description" if regularisation else settings.preset]
    return " ".join([*parts, f"Caption this {'clip' if moving else 'picture'}.", preset, *[_MOTION] * moving, _FORM])
