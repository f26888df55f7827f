"""The table of recipes, and the page that is made of it."""

import runpy

import pytest
from oracles import REPO, oracle_json

TABLE = runpy.run_path(str(REPO / "nodes/host/stock/recipes.py"))


def test_the_page_is_up_to_date():
    script = runpy.run_path(str(REPO / "scripts/build_recipes.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/build_recipes.py"


@pytest.mark.oracle
def test_a_row_is_called_tested_only_if_its_class_is():
    tested = {case["class"] for case in oracle_json("stock-models.json").values()} | {"tiny-stock"}
    assert [row.title for row in TABLE["RECIPES"] if row.tested and row.host_class not in tested] == []


@pytest.mark.parametrize(
    ("host_class", "file", "title", "distilled"),
    [
        ("Flux2", "flux-2-klein-base-4b-fp8", "Flux.2 Klein base", False),
        ("Flux2", "flux-2-klein-4b-fp8", "Flux.2 Klein, distilled", True),
        ("QwenImage", "qwen_image_2512_fp8_e4m3fn", "Qwen-Image and Edit 2509", False),
        ("QwenImage", "qwen_image_edit_fp8_e4m3fn", "Qwen-Image-Edit", False),
        ("ZImage", "z_image_turbo_bf16", "Z-Image Turbo", True),
        ("ZImage", "z_image_de_turbo_v1_bf16", "Z-Image", False),
        ("SDXL", "sd_xl_turbo_1.0_fp16", "SDXL", True),
        ("LTXAV", "ltx-2-19b-distilled", "LTX-2", True),
        ("HunyuanVideo15", "hunyuanvideo1.5_720p_i2v_cfg_distilled_fp16", "HunyuanVideo 1.5 image-to-video", False),
        ("Lumina2", "lumina_2", "", False),
    ],
)
def test_a_files_name_picks_its_row(host_class, file, title, distilled):
    recipe = TABLE["recipe_for"](host_class, f"{file}.safetensors", {}, flow=True)
    assert (recipe.title, bool(recipe.distilled)) == (title, distilled)


def test_flux_2_dev_is_known_by_its_guidance_input_and_previewed_without_cfg():
    recipe = TABLE["recipe_for"]("Flux2", "mine.safetensors", {"guidance_embed": True}, flow=True)
    assert (recipe.title, recipe.preview_cfg) == ("Flux.2 dev", 1.0)
