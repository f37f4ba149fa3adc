"""Computes the model card's counts on forgeries and authentic images, by evidence type.

python -m benchmarks.real_edits DATA OWN HARMLESS CASIA [--sets PATTERN] [--save FILE.jsonl]

DATA contains `forged`, `generated`, `realistic` and `untouched`. OWN is the output of
`benchmarks.own_edits`, and HARMLESS that of `benchmarks.harmless`.
"""

import argparse
import io
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps

import tfedge
from tfedge.imaging.reading import find_images, read_image
from tfedge.structures import EVIDENCE_TYPES
from tfedge.utils.paths import AnyPath

REMOVAL_SETS = ("lama", "deepfill", "ldm", "pixelhacker", "sd-blend")
INPAINTING_SETS = ("coco-sd", "coco-sdxl", "coco-dalle2", "ade-sd", "ade-lama")
CASIA_STEP = 10  # Every tenth image receives the benign transforms.
type ImageLoader = Callable[[], bytes]
type Transform = Callable[[Image.Image], Image.Image]


def encode_transformed(path: AnyPath, transform: Transform, **options: Any) -> bytes:
    """Encode the image after `transform`, as a PNG unless `options` give another format."""
    image, file = transform(Image.fromarray(read_image(path).pixels)), io.BytesIO()
    defaults: dict[str, Any] = {"format": "PNG", "compress_level": 1, "exif": image.getexif()}
    image.save(file, **defaults | options)
    return file.getvalue()


def add_date_stamp(image: Image.Image) -> Image.Image:
    corner, font = np.subtract(image.size, 10).tolist(), ImageFont.load_default(image.height // 16)
    ImageDraw.Draw(image).text(corner, "2024/06/17", (255, 150, 0), font, anchor="rs")
    return image


def rotate_image(image: Image.Image, tagged: bool) -> Image.Image:
    image = image.transpose(Image.Transpose.ROTATE_90)
    if tagged:
        image.getexif()[ExifTags.Base.Orientation] = 6
    return image


BENIGN_TRANSFORMS: dict[str, Transform] = {
    "bars": lambda image: ImageOps.expand(image, (0, image.height // 7)),
    "date stamp": add_date_stamp,
    "grey": ImageOps.grayscale,
    "turned, as phones store it": partial(rotate_image, tagged=True),
    "turned, with no tag": partial(rotate_image, tagged=False),
}


def list_datasets(
    data: Path, own: Path, harmless: Path, casia: Path
) -> dict[str, list[ImageLoader]]:
    """Map each dataset's name to functions that return its encoded images."""
    directories = {
        name: data / f"forged/{name}/images"
        for name in (*REMOVAL_SETS, *INPAINTING_SETS, "ps-battles", "ardizzone")
    }
    for name in ("ps-battles", "ardizzone", "coco-sd", "ldm"):
        directories[f"{name} originals"] = data / f"forged/{name}/untouched"
    directories |= {
        name: data / name for name in ("generated", "realistic/generated", "realistic/authentic")
    }
    directories |= {f"harmless {path.name}": path for path in sorted(harmless.iterdir())}
    for name in ("removals", "retyped"):
        directories |= {name: own / name / "images", f"{name}, control": own / name / "untouched"}
    files = {name: find_images(directory) for name, directory in directories.items()}
    files |= {name: paths[::2] for name, paths in files.items() if name.endswith("control")}
    for index, path in enumerate(find_images(data / "untouched")):
        half = "reported" if index % 2 else "calibrated on"
        files.setdefault(f"untouched {path.parent.name}, {half}", []).append(path)
    casia_paths = [path for path in find_images(casia) if path.suffix == ".jpg"]
    files["CASIA sample"] = casia_paths[::CASIA_STEP]

    datasets = {name: [path.read_bytes for path in paths] for name, paths in files.items()}
    resave = partial(encode_transformed, transform=Image.Image.copy, format="JPEG", quality=90)
    datasets |= {
        f"{name}, JPEG 90": [partial(resave, path) for path in files[name]] for name in REMOVAL_SETS
    }
    for name, transform in BENIGN_TRANSFORMS.items():
        datasets[f"CASIA sample, {name}"] = [
            partial(encode_transformed, path, transform) for path in files["CASIA sample"]
        ]
    return datasets


def measure_image(detector: Any, content: bytes) -> dict[str, Any]:
    """Return the logits, the generated branch's features and the maximum redaction score."""
    outputs = detector.compute_outputs(read_image(content))
    names = [name for name in outputs if name.endswith(("_logit", "_features", "score"))]
    row = {name: outputs[name][0].tolist() for name in names}
    return row | {"redaction_score": float(outputs["redaction_scores"].max())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "own", "harmless", "casia"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--sets", default="", help="a regular expression for the sets' names")
    parser.add_argument("--save", type=Path, help="appends each image's outputs to this file")
    parser.add_argument("--model", default="default")
    options = parser.parse_args()
    detector, labels = tfedge.load(options.model), {}
    threshold = float(tfedge.load_model(options.model).operating_point.numpy())
    columns = "of", "tampered", *EVIDENCE_TYPES, "generated", "redacted"
    print(f"{'':44}", *(f"{column:>9}" for column in columns))
    datasets = list_datasets(options.data, options.own, options.harmless, options.casia)
    for name in filter(re.compile(options.sets).search, datasets):
        rows = [measure_image(detector, load()) for load in datasets[name]]
        labels[name] = table = np.array(
            [
                [row[f"{prefix}_logit"] >= threshold for prefix in ("image", *EVIDENCE_TYPES)]
                + [row[f"{prefix}_score"] >= 0.5 for prefix in ("generated", "redaction")]
                for row in rows
            ]
        )
        if options.save:
            with options.save.open("a") as file:
                file.writelines(json.dumps({"set": name} | row) + "\n" for row in rows)
        if name.startswith("CASIA sample,") and "CASIA sample" in labels:
            name, table = f"{name}: flips", table != labels["CASIA sample"]
        counts = len(rows), *table.sum(axis=0)
        print(f"{name:44}", *(f"{count:9}" for count in counts), flush=True)


if __name__ == "__main__":
    main()
