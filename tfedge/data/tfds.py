"""TensorFlow Datasets builders. Importing this module registers `tfedge_casia1` and the others."""

import io
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from tfedge.data.index import DatasetIndex
from tfedge.data.layouts import read_index
from tfedge.data.layouts.loading import load_entries
from tfedge.data.splits import Group, split_index
from tfedge.imaging.encoding import encode_png, transcode_for_graph
from tfedge.utils.paths import parse_path
from tfedge.utils.runtime import import_extra

tfds = import_extra("tensorflow_datasets", "tfds")
MANIPULATION_TYPES = ["unknown", "untouched", "splice", "copy-move", "removal"]
PAPER_LAYOUTS = ("casia", "columbia", "nist16")  # The others have only a test split.


class _Benchmark(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined, call-arg]
    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = """Unpack the dataset, with its masks, into `manual_dir` or its
    subdirectory casia1, casia2, columbia, coverage, nist16 or imd2020. See data/README.md."""

    def _info(self) -> Any:
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "image/filename": tfds.features.Text(),
            "mask": tfds.features.Image(shape=(None, None, 1), encoding_format="png"),
            "boxes": tfds.features.Sequence(tfds.features.BBoxFeature()),
            "label": tfds.features.ClassLabel(names=["untouched", "tampered"]),
            "kind": tfds.features.ClassLabel(names=MANIPULATION_TYPES),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "mask"),
        )

    def _split_generators(self, manager: Any) -> dict[str, Iterator]:
        root = parse_path(str(manager.manual_dir))
        name = self.name.removeprefix("tfedge_")
        layout = "casia" if name in ("casia1", "casia2") else name
        index = read_index(root / name if (root / name).is_dir() else root, layout)
        splits = split_index(index, "paper" if layout in PAPER_LAYOUTS else (0, 0, 1), seed=0)
        return {split: self._generate_examples(groups, index) for split, groups in splits.items()}

    def _generate_examples(self, groups: list[Group], index: DatasetIndex) -> Iterator[tuple]:
        for entry, example in load_entries(chain.from_iterable(groups)):
            assert example.mask is not None and example.boxes is not None
            boxes = example.boxes / np.tile(example.pixels.shape[1::-1], 2)
            features = {
                "image": io.BytesIO(transcode_for_graph(entry.image.read_bytes())),
                "image/filename": index.get_image_name(entry),
                "mask": io.BytesIO(encode_png(example.mask.astype(np.uint8))),
                "boxes": [tfds.features.BBox(y0, x0, y1, x1) for x0, y0, x1, y1 in boxes],
                "label": int(example.tampered),
                "kind": example.manipulation_type or "unknown",
            }
            yield features["image/filename"], features


class TfedgeCasia1(_Benchmark):
    """CASIA v1 (Dong, Wang and Tan 2013), with masks by Pham et al. 2019."""


class TfedgeCasia2(_Benchmark):
    """CASIA v2 (Dong, Wang and Tan 2013), with masks by Pham et al. 2019."""


class TfedgeColumbia(_Benchmark):
    """The Columbia uncompressed splicing dataset (Hsu and Chang 2006)."""


class TfedgeNist16(_Benchmark):
    """The NIST Nimble Challenge 2016 manipulation dataset."""


class TfedgeCoverage(_Benchmark):
    """COVERAGE: copy-moves among similar but genuine objects (Wen et al. 2016)."""


class TfedgeImd2020(_Benchmark):
    """IMD2020: forgeries collected from the web."""
