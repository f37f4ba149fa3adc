"""Draws the README's figure: the bundled forgery, with an arrow from the source to the copy."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import tfedge
from tfedge.examples import EXAMPLE
from tfedge.imaging.drawing import BOX_COLOR, draw_overlay
from tfedge.imaging.reading import read_image

SOURCE_COLOR = (0, 220, 255)


def main() -> None:
    pixels, result = read_image(EXAMPLE).pixels, tfedge.load().detect(EXAMPLE)
    margin = (result.width - result.height) // 2
    annotated = draw_overlay(pixels, result.mask_uint8, [], result.width)[margin:-margin].copy()
    copy, source = np.array([result.regions[0].box, result.regions[0].copy_of]).reshape(2, 2, 2)
    for name, corners, color in (("source", source, SOURCE_COLOR), ("copy", copy, BOX_COLOR)):
        cv2.rectangle(annotated, corners[0].tolist(), corners[1].tolist(), color, 2)
        origin = (corners[0] - (0, 8)).tolist()
        cv2.putText(annotated, name, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.7, color, 2, cv2.LINE_AA)
    start, end = (corners.mean(axis=0).astype(int).tolist() for corners in (source, copy))
    cv2.arrowedLine(annotated, start, end, (255, 255, 255), 3, cv2.LINE_AA)
    figure = np.hstack([pixels, np.full_like(pixels[:, :8], 255), annotated])
    Image.fromarray(figure).save(Path(__file__).parent.parent / "docs/example.jpg", quality=85)


if __name__ == "__main__":
    main()
