"""Draw docs/notebook.png: the summary of a training checkpoint, as a notebook shows it.

It needs `chromium` on the PATH, or its path in CHROMIUM.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import ivalue

PICTURE = Path(__file__).parents[1] / "docs" / "notebook.png"
THEMES = {"light": "background:#fff;color:#1f2328", "dark": "background:#111;color:#ddd"}
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--hide-scrollbars"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


def checkpoint() -> dict[str, object]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.normal(0, 0.02, shape).astype(np.float32)

    model = {"embed.weight": normal(4000, 128)}
    for block in range(6):
        model[f"blocks.{block}.qkv.weight"] = random.uniform(-0.1, 0.1, (384, 128)).astype("f4")
        model[f"blocks.{block}.mlp.weight"] = normal(512, 128)
        model[f"blocks.{block}.norm.weight"] = 1 + np.abs(normal(128))
    moments = {
        number: {"exp_avg": normal(*weight.shape), "exp_avg_sq": normal(*weight.shape) ** 2}
        for number, weight in enumerate(model.values())
    }
    model["head.weight"] = model["embed.weight"]
    return {"epoch": 12, "model": model, "optimizer": {"state": moments}}


def screenshot(html: str, picture: Path, size: tuple[int, int], theme: str = "light") -> None:
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if browser is None:
        raise SystemExit("install Chromium, or give its path in CHROMIUM")
    # Chromium does not start as root with its sandbox.
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "page.html")
        head = f'<!doctype html><meta charset="utf-8"><body style="{THEMES[theme]}">'
        page.write_text(head + html, encoding="utf-8")
        places = [f"--user-data-dir={folder}/profile", f"--screenshot={picture.resolve()}"]
        command = [browser, *FLAGS, *as_root, *places, f"--window-size={size[0]},{size[1]}"]
        subprocess.run([*command, page.as_uri()], check=True, capture_output=True, timeout=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=PICTURE)
    parser.add_argument("--theme", choices=list(THEMES), default="light")
    options = parser.parse_args()
    output = options.output.resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        ivalue.save(checkpoint(), "last.ckpt")
        summary = ivalue.inspect("last.ckpt", stats=True)
    screenshot(summary._repr_html_(), output, (1040, 366), options.theme)


if __name__ == "__main__":
    main()
