"""Counts the small clones in camera images whose copy and source boxes are both detected.

python -m benchmarks.clones PHOTOS OUT

Each image is cloned twice at random positions, once feathered and once healed, without the
training synthesis. An existing dataset in OUT is reused.
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import tfedge
from tfedge.imaging.reading import find_images, read_image

DIAMETER_FRACTION = 1 / 9  # Of the short side.
JPEG_QUALITY = 90
MIN_IOU = 0.5
BOUNDARY_TYPES = ("feathered", "healed")

Box = Sequence[float]  # x0, y0, x1, y1 in pixels.


def add_clone(
    pixels: np.ndarray, boundary: str, rng: np.random.Generator
) -> tuple[np.ndarray, Box, Box]:
    """Return `pixels` (H, W, 3) with one circular clone, and the copy and source boxes."""
    size = np.array(pixels.shape[1::-1])
    side = round(size.min() * DIAMETER_FRACTION)
    corners = np.zeros((2, 2), int)
    while abs(corners[0] - corners[1]).max() < 1.5 * side:
        corners = rng.integers(2, size - side - 2, (2, 2))
    tampered = pixels.copy()
    target, source = (tampered[y : y + side, x : x + side] for x, y in corners)
    distance_to_edge = side / 2 - np.hypot(*np.indices((side, side)) - (side - 1) / 2)
    if boundary == "healed":
        mask = np.uint8(255) * (distance_to_edge > 0)
        target[:] = cv2.seamlessClone(source, target, mask, (side // 2,) * 2, cv2.NORMAL_CLONE)
    else:
        alpha = np.clip(distance_to_edge / (0.06 * side), 0, 1)[..., None]
        target[:] = np.round(alpha * source + (1 - alpha) * target)
    copy_box, source_box = np.hstack([corners, corners + side]).tolist()
    return tampered, copy_box, source_box


def create_dataset(image_directory: Path, output_directory: Path, seed: int) -> None:
    """Write the clones of every image, with their ground-truth boxes in clones.json."""
    output_directory.mkdir(parents=True, exist_ok=True)
    rng, ground_truth = np.random.default_rng(seed), {}
    for path in find_images(image_directory):
        pixels = read_image(path).pixels
        for boundary in BOUNDARY_TYPES:
            tampered, box, copy_of = add_clone(pixels, boundary, rng)
            name = f"{path.stem}-{boundary}.jpg"
            Image.fromarray(tampered).save(output_directory / name, quality=JPEG_QUALITY)
            ground_truth[name] = {"kind": boundary, "box": box, "copy_of": copy_of}
    (output_directory / "clones.json").write_text(json.dumps(ground_truth, indent=1))


def boxes_match(first: Box, second: Box) -> bool:
    boxes = np.array([first, second], float)
    intersection = np.maximum(boxes[:, 2:].min(axis=0) - boxes[:, :2].max(axis=0), 0).prod()
    return intersection >= MIN_IOU * (
        (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).sum() - intersection
    )


def classify_prediction(pairs: Sequence[tuple[Box, Box]], box: Box, copy_of: Box) -> str:
    """Compare the predicted (copy, source) `pairs` with the ground truth."""
    for name, ground_truth in (
        ("both boxes right", (box, copy_of)),
        ("sides swapped", (copy_of, box)),
    ):
        if any(all(map(boxes_match, pair, ground_truth, strict=True)) for pair in pairs):
            return name
    return "other boxes" if pairs else "no copy found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="authentic images that were not used in training")
    parser.add_argument("out", type=Path, help="the output directory")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not (options.out / "clones.json").exists():
        create_dataset(options.photos, options.out, options.seed)

    detector, counts = tfedge.load(), {boundary: Counter[str]() for boundary in BOUNDARY_TYPES}
    for name, ground_truth in json.loads((options.out / "clones.json").read_text()).items():
        regions = detector.detect(options.out / name).regions
        pairs = [(region.box, region.copy_of) for region in regions if region.copy_of]
        counts[ground_truth["kind"]][
            classify_prediction(pairs, ground_truth["box"], ground_truth["copy_of"])
        ] += 1
    for boundary, count in {**counts, "all": sum(counts.values(), Counter[str]())}.items():
        summary = ", ".join(f"{total} {category}" for category, total in count.most_common())
        print(f"{boundary} ({count.total()}):", summary)


if __name__ == "__main__":
    main()
