"""Passes images through Stable Diffusion's autoencoders, for the `generated` manipulation type.

python scripts/autoencode.py PHOTOS OUT [--count 400]

Repeat the command to resume it.
"""

import argparse
from pathlib import Path

from rebuild_stages.reconstruction import SIDE_LENGTH, autoencode_images
from rebuild_stages.sources import split_images
from tfedge.data.synthesis.pool import PhotoPool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", help="authentic images; only the training split is used")
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--side", type=int, default=SIDE_LENGTH, help="in pixels; a multiple of 16")
    options = parser.parse_args()
    images = split_images(PhotoPool.from_folder(options.photos).photos).training
    autoencode_images(images[:: -(-len(images) // options.count)], options.out, options.side)


if __name__ == "__main__":
    main()
