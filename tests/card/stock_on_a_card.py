"""Trains tiny-stock in a real ComfyUI, on the GPU or with --stand-in-card, and prints each case's report."""

import json
import sys
from pathlib import Path

from comfy_server import COMFYUI

from framekiln.core.progress import silent
from framekiln.core.report import Report
from framekiln.core.settings.model import VaeOptions
from framekiln.core.settings.stock import TINY_STOCK, StockFiles
from framekiln.nodes.host.library import Library


def main(source, folder, *flags):
    library = Library(COMFYUI, StockFiles(Path(TINY_STOCK)), VaeOptions())  # Before PyTorch is imported.
    import stand_in_card
    from card_runs import check_training

    if "--stand-in-card" in flags:
        stand_in_card.adapt_pack(stand_in_card.install())
    with library.opened(stand_in_card.CUDA, silent) as resident:
        import comfy.model_management as host

        from framekiln.nodes.host.stock.encoders import StockEncoders
        from framekiln.nodes.host.stock.loaders import load_stock
        from framekiln.nodes.host.stock.trainable import StockTrainable

        reports = {"resident": check_training(resident, Path(source), Path(folder, "bf16"), host.unload_all_models)}
        host.vram_state = host.VRAMState.NO_VRAM
        fp8 = load_stock(StockFiles(Path(TINY_STOCK), weight_dtype="fp8_e4m3fn"), silent, Report())
        streamed = StockTrainable(StockEncoders(fp8))
        reports["streamed"] = check_training(streamed, Path(source), Path(folder, "fp8"), host.unload_all_models)
    print(json.dumps({name: report.engaged for name, report in reports.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
