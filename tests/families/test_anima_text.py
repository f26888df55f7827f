import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import CPU

from framekiln.core.families.anima.prompt import weighted_spans
from framekiln.core.families.opening import open_model
from framekiln.core.report import Report


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("a (red:1.5) fox", [("a ", 1), ("red", 1.5), (" fox", 1)]),
        ("((red)) fox", [("red", pytest.approx(1.21)), (" fox", 1)]),
        (r"miku \(vocaloid\)", [("miku (vocaloid)", 1)]),
        (":) (a:b) (", [(":) ", 1), ("a:b", 1.1), (" (", 1)]),
        ("(x:nan)", [("x:nan", 1.1)]),
    ],
)
def test_prompt_weights(text, spans):
    assert weighted_spans(text) == spans


@given(st.text("ab (\\)") | st.integers(0, 3000).map(lambda depth: "(" * depth + "a" + ")" * depth))
def test_no_word_of_a_prompt_is_lost(text):
    assert [c for words, _ in weighted_spans(text) for c in words if c in "ab "] == [c for c in text if c in "ab "]


@pytest.mark.parametrize("reference", [False, True])
def test_rows_of_a_batch_dont_see_each_others_length(reference):
    """One caption is longer than the 512 rows that shorter ones are padded to, and is not cut."""
    model, latent = open_model("tiny-anima"), torch.randn(3, 16, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    with model.use(["text_encoder", "dit", "adapter"], CPU) as loaded:
        texts = [model.family.encode_text(loaded, text) for text in ("", "a red circle", "x, " * 200)]
        assert len(texts[2]["t5_ids"]) > 512
        ours, plain = (model.family.denoiser(loaded, Report(), reference=flag) for flag in (reference, True))
        alone = [
            plain(row[None], torch.ones(1), plain.prepare([text])) for row, text in zip(latent, texts, strict=True)
        ]
        torch.testing.assert_close(
            ours(latent, torch.ones(3), ours.prepare(texts)), torch.cat(alone), atol=1e-4, rtol=0
        )
