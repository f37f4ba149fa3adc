"""Measures recall on degraded forgeries, inside and outside the `inconclusive` rule.

python -m benchmarks.inconclusive DATA OWN SCORING WORK [--model MODEL]

DATA contains `forged`, `train` and `untouched`, OWN is the output of `benchmarks.own_edits`, and
SCORING contains `casia1` and `columbia`. WORK caches the degraded files and each model's scores,
so a changed rule is evaluated without running the model.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from benchmarks.harmless import create_screenshot
from benchmarks.real_edits import encode_transformed
from tfedge import api
from tfedge.imaging.reading import find_images, read_file, read_image
from tfedge.structures import DEFAULT_THRESHOLD, Predictions, Result
from tfedge.utils.paths import AnyPath

type Row = dict[str, Any]


def encode_resized(path: AnyPath, quality: int, max_side: int = 2**16, scale: float = 1) -> bytes:
    """Downscale by `scale`, and further to `max_side`, then encode as a JPEG without metadata."""

    def resize(image: Image.Image) -> Image.Image:
        side = min(max_side, round(scale * max(image.size)))
        return ImageOps.contain(image, (side, side), Image.Resampling.LANCZOS)

    return encode_transformed(path, resize, format="JPEG", quality=quality, exif=b"")


def encode_screenshot(path: AnyPath) -> bytes:
    rng = random.Random(path.name)
    return encode_transformed(path, lambda image: create_screenshot(image, [], rng))


DEGRADATIONS: dict[str, Callable[[AnyPath], bytes]] = {
    "none": read_file,
    "75% size, JPEG 92": partial(encode_resized, quality=92, scale=0.75),
    "1280 px, JPEG 87": partial(encode_resized, quality=87, max_side=1280),
    "1600 px, JPEG 75": partial(encode_resized, quality=75, max_side=1600),
    "JPEG 60": partial(encode_resized, quality=60),
    "JPEG 30": partial(encode_resized, quality=30),
    "320 px, JPEG 92": partial(encode_resized, quality=92, max_side=320),
    "160 px, JPEG 92": partial(encode_resized, quality=92, max_side=160),
    "screenshot": encode_screenshot,
}


def sample_forgeries(data: Path, own: Path, scoring: Path) -> Iterator[Row]:
    """Sample 60 forgeries. Diffusion inpaintings are excluded: even undegraded, most are missed."""
    sources = {
        "removals": (own / "removals/images", 20),
        "retyped": (own / "retyped/images", 8),
        "ps-battles": (data / "forged/ps-battles/images", 10),
        "ardizzone": (data / "forged/ardizzone/images", 6),
        "lama": (data / "forged/lama/images", 4),
        "casia": (scoring / "casia1/Sp", 8),
        "columbia": (scoring / "columbia/4cam_splc", 4),
    }
    for source, (directory, count) in sources.items():
        paths = [path for path in find_images(directory) if "edgemask" not in path.name]
        for index, path in enumerate(random.Random(0).sample(paths, count)):
            split = "held out" if index % 2 else "development"
            yield {"source": source, "split": split, "path": path}


def write_degraded_files(forgeries: Iterator[Row], directory: Path) -> Iterator[Row]:
    directory.mkdir(parents=True, exist_ok=True)
    for row in forgeries:
        for index, (degradation, encode) in enumerate(DEGRADATIONS.items()):
            path = directory / f"{row['source']}-{row['path'].stem}-{index}"
            if not path.exists():
                path.write_bytes(encode(row["path"]))
            yield row | {"degradation": degradation, "path": path, "original": row["path"]}


def compute_scores(model: str, paths: list[Path], work_directory: Path) -> dict[str, float]:
    """Map each file's name to its score, running `model` only on those that are not cached."""
    cache_path = work_directory / f"scores-{api.get_model_id(model)}.json"
    scores = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    if pending := [path for path in paths if path.name not in scores]:
        predictor = api.load(model)
        for path in pending:
            scores[path.name] = predictor.detect(path).score
            cache_path.write_text(json.dumps(scores, indent=0))
    return scores


def find_reason(path: AnyPath) -> str | None:
    return Result.from_predictions("", Predictions(), read_image(path), 1).inconclusive


def is_detected(row: Row) -> bool:
    return row["score"] >= DEFAULT_THRESHOLD


def format_recall(rows: list[Row]) -> str:
    count = sum(map(is_detected, rows))
    return f"{count:4}/{len(rows):<4}{count / len(rows):4.0%}" if rows else " " * 13


def print_recalls(name: str, rows: list[Row]) -> None:
    marked, unmarked = ([row for row in rows if bool(row["reason"]) is x] for x in (True, False))
    print(f"{name:20}", *map(format_recall, (rows, marked, unmarked)), sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "own", "scoring", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="default")
    options = parser.parse_args()
    forgeries = sample_forgeries(options.data, options.own, options.scoring)
    rows = list(write_degraded_files(forgeries, options.work / "images"))
    scores = compute_scores(options.model, [row["path"] for row in rows], options.work)
    for row in rows:
        row |= {"score": scores[row["path"].name], "reason": find_reason(row["path"])}
    print(f"{'recall':20}", *(f"{name:^13}" for name in ("all", "marked", "unmarked")), sep="  ")
    print_recalls("all", rows)
    for key in ("split", "degradation", "source", "reason"):
        print()
        for value in filter(None, dict.fromkeys(row[key] for row in rows)):
            print_recalls(value, [row for row in rows if row[key] == value])
    # This excludes the forgeries that are missed even before degradation.
    detected = {
        row["original"] for row in rows if row["degradation"] == "none" and is_detected(row)
    }
    print()
    print_recalls(
        "detected undegraded",
        [row for row in rows if row["original"] in detected and row["degradation"] != "none"],
    )
    print("\nReasons on authentic images:")
    for directory in [*sorted(options.data.glob("untouched/*/")), options.data / "train/camera"]:
        reasons = Counter(map(find_reason, find_images(directory)))
        print(f"{directory.relative_to(options.data)!s:24}", dict(reasons))


if __name__ == "__main__":
    main()
