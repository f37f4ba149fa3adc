"""Creates the bundled forgery: a second spoon, copied onto the table.

The image is scikit-image's `coffee`, by Rachel Michetti, CC0. Requires `pip install scikit-image`.
"""

import cv2
import numpy as np
from PIL import Image
from skimage import data

from tfedge.data.synthesis.compositing import blend_images
from tfedge.examples import EXAMPLE
from tfedge.imaging.masks import rasterize_polygons

BOWL = cv2.ellipse2Poly((367, 286), (41, 39), 0, -58, 272, 10)
HANDLE = [
    (373, 230),
    (386, 200),
    (399, 150),
    (410, 104),
    (420, 102),
    (408, 155),
    (392, 205),
    (384, 236),
]
OFFSET = (172, 50)


def main() -> None:
    pixels = data.coffee()
    height, width, _ = pixels.shape
    spoon = rasterize_polygons([np.vstack([BOWL, HANDLE])], height, width)
    transform = np.column_stack([np.eye(2), OFFSET])
    copy, mask = (cv2.warpAffine(array, transform, (width, height)) for array in (pixels, spoon))
    forged = blend_images(copy, pixels, cv2.GaussianBlur(mask, (0, 0), 0.8))
    Image.fromarray(forged).save(EXAMPLE, quality=92)
    print(f"{EXAMPLE}: the copy's x, y, width and height are {cv2.boundingRect(mask)}")


if __name__ == "__main__":
    main()
