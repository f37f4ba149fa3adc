"""The record format: a `tf.train.Example` with the TF Object Detection API's keys.

docs/data.md specifies it. Worker processes import this module, so it must not import TensorFlow.
"""

import hashlib
import logging
from dataclasses import replace
from functools import cache
from itertools import chain, compress, repeat
from typing import Any

import cv2
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from tfedge.data.index import AUTHENTIC_NAMES
from tfedge.data.layouts.file_tree import normalize_name
from tfedge.data.layouts.masks import get_label_orientation, read_mask
from tfedge.errors import DataError, ImageError
from tfedge.imaging.masks import binarize_mask
from tfedge.imaging.orientation import apply_orientation, orient_boxes
from tfedge.imaging.reading import StoredImage, read_image
from tfedge.structures import Example

FORMAT_VERSION = 1
IMAGE, FILENAME, IMAGE_CLASS = "image/encoded", "image/filename", "image/class/label"
VERSION, TAMPERED, SOURCE = "tfedge/format_version", "tfedge/tampered", "tfedge/source"
CORNERS = [f"image/object/bbox/{name}" for name in ("xmin", "ymin", "xmax", "ymax")]
BOX_CLASSES, INSTANCE_MASKS = "image/object/class/text", "image/object/mask"
SEMANTIC_MASK, IGNORED_MASK = "image/segmentation/class/encoded", "tfedge/ignored"
BOX_TOLERANCE = 0.05  # By which normalized coordinates can exceed [0, 1].

# The field numbers of tensorflow/core/example/{example,feature}.proto.
EXAMPLE_DESCRIPTOR = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: ".BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: ".FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: ".Int64List" oneof_index: 0 } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: ".Features.FeatureEntry" }
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: ".Feature" } } }
message_type { name: "Example" field { name: "features" number: 1 type_name: ".Features" } }
"""

_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(EXAMPLE_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()))
ExampleMessage: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def serialize_example(example: Example, file: bytes, name: str, source_id: int) -> bytes:
    """Serialize `example` as a record.

    Args:
        example: The label, in the frame of the stored pixels.
        file: A JPEG or PNG file that decodes to `example.pixels`.
        name: The value of `image/filename`.
        source_id: The value of `image/source_id`.
    """
    height, width = example.pixels.shape[:2]
    boxes = np.zeros((0, 4)) if example.boxes is None else example.boxes
    strings = {
        IMAGE: [file],
        "image/format": [b"png" if file.startswith(b"\x89PNG") else b"jpeg"],
        FILENAME: [name.encode(errors="replace")],
        "image/source_id": [b"%d" % source_id],  # Model Garden parses this as a number.
        "image/key/sha256": [hashlib.sha256(file).hexdigest().encode()],
        BOX_CLASSES: [b"tampered"] * len(boxes),
        "tfedge/annotation": [example.annotation.encode()],
        "tfedge/kind": [example.manipulation_type.encode()],
        SOURCE: [example.source.encode(errors="replace")],
    }
    if example.tampered and example.mask is not None:
        strings[SEMANTIC_MASK] = [_encode_mask(example.mask)]
        strings["image/segmentation/class/format"] = [b"png"]
        strings[INSTANCE_MASKS] = [_encode_instance_mask(example.mask, box) for box in boxes]
    if example.ignored is not None:
        strings[IGNORED_MASK] = [_encode_mask(example.ignored)]
    integers = {
        "image/height": [height],
        "image/width": [width],
        "image/object/class/label": [1] * len(boxes),
        TAMPERED: [int(example.tampered)],
        VERSION: [FORMAT_VERSION],
    }
    floats = dict(zip(CORNERS, (boxes / (width, height, width, height)).T, strict=True))
    message = ExampleMessage()
    for field, features in ("bytes", strings), ("int64", integers), ("float", floats):
        for key, values in features.items():
            getattr(message.features.feature[key], f"{field}_list").value.extend(values)
    return message.SerializeToString(deterministic=True)


def _encode_instance_mask(mask: np.ndarray, box: np.ndarray) -> bytes:
    x0, y0, x1, y1 = box.astype(int)
    instance = np.zeros_like(mask)
    instance[y0:y1, x0:x1] = mask[y0:y1, x0:x1]
    return _encode_mask(instance)


def _encode_mask(mask: np.ndarray) -> bytes:
    return cv2.imencode(".png", mask.view(np.uint8))[1].tobytes()


class Record:
    """A parsed record, from tfedge or from the Object Detection API.

    This is the reference parser. `parsing.parse_record` is its equivalent in TensorFlow ops, for
    the records that `scanning` finds to be graph-parsable; it converts the others through this one.

    Attributes:
        version: The format version, or 0 for another tool's record.
        file: The encoded image.
        is_tampered_box: Bool (G,), false for the boxes whose class is in `AUTHENTIC_NAMES`.
        mask_files: The semantic mask if there is one, or else the masks of the tampered boxes.
    """

    def __init__(self, serialized: bytes) -> None:
        try:
            self.message = ExampleMessage.FromString(serialized)
        except DecodeError as error:
            raise DataError("a record is not a tf.train.Example") from error
        self.features = features = self.message.features.feature
        self._is_classification = IMAGE_CLASS in features and CORNERS[0] not in features
        self.version, self.file = self.get_integer(VERSION), self.get_bytes(IMAGE)
        self.is_tampered_box = np.ones(len(features[CORNERS[0]].float_list.value), bool)
        for index, name in enumerate(features[BOX_CLASSES].bytes_list.value):
            if normalize_name(name.decode(errors="replace")) in AUTHENTIC_NAMES:
                self.is_tampered_box[index : index + 1] = False
        instance_masks = self._select_tampered(features[INSTANCE_MASKS].bytes_list.value)
        self.mask_files = list(features[SEMANTIC_MASK].bytes_list.value) or instance_masks

    def get_bytes(self, key: str) -> bytes:
        return next(iter(self.features[key].bytes_list.value), b"")

    def get_integer(self, key: str) -> int:
        return next(iter(self.features[key].int64_list.value), 0)

    def compute_digest(self) -> bytes:
        return hashlib.sha1(self.file, usedforsecurity=False).digest()

    def parse_boxes(self) -> np.ndarray:
        """Return the tampered boxes (G, 4) in normalized coordinates."""
        corners = [self.features[key].float_list.value for key in CORNERS]
        if len(set(map(len, corners))) > 1:
            raise DataError("its lists of box coordinates differ in length")
        boxes = np.array(corners, np.float32).T
        if not (abs(boxes - 0.5) <= 0.5 + BOX_TOLERANCE).all():
            raise DataError("its box coordinates must be normalized to [0, 1]")
        return boxes.clip(0, 1)[self.is_tampered_box]

    def decode_example(self) -> Example:
        """Decode the image and its label; raise `DataError`, naming the record, on failure."""
        name, source = (self.get_bytes(key).decode(errors="replace") for key in (FILENAME, SOURCE))
        if not source and self.version:
            source = "unknown"  # Synthetic records without a source can all share one.
        try:
            if self.version > FORMAT_VERSION:
                raise DataError(f"its format {self.version} is from a newer tfedge; upgrade tfedge")
            if self._is_classification and not self.version:
                raise DataError("it is a classification record, whose classes are unknown")
            if not self.file:
                raise DataError(f"it has no {IMAGE}")
            image = read_image(self.file, verify=False)
            return replace(self._decode_label(image), name=name, stored_image=image, source=source)
        except (DataError, ImageError) as error:
            raise DataError(f"record {name or 'with no name'}: {error}") from error

    def _select_tampered(self, instances: Any) -> list:
        return list(compress(instances, chain(self.is_tampered_box, repeat(True))))

    def _decode_label(self, image: StoredImage) -> Example:
        pixels, boxes, mask, ignored = image.pixels, self.parse_boxes(), None, None
        if len(boxes) or not len(self.is_tampered_box):  # Authentic boxes can have masks too.
            mask, ignored = self._decode_masks(pixels.shape[:2])
        orientation = get_label_orientation(image, None if mask is None else mask.shape)
        if not self.version and orientation != 1 and (len(boxes) or mask is not None):
            _warn_about_orientation()
            boxes = orient_boxes(boxes, orientation)
            mask = None if mask is None else apply_orientation(mask, orientation).copy()
            ignored = None if ignored is None else apply_orientation(ignored, orientation).copy()
        if mask is not None and mask.shape != pixels.shape[:2]:
            raise DataError("its mask and its image differ in size")
        manipulation_type = self.get_bytes("tfedge/kind").decode()
        if len(boxes):
            boxes = (boxes * np.tile(pixels.shape[1::-1], 2)).round(2).astype(np.float32)
            return Example(pixels, True, mask, boxes, manipulation_type, ignored=ignored)
        if mask is not None:
            return replace(Example.from_mask(pixels, mask, manipulation_type), ignored=ignored)
        if self.get_integer(TAMPERED):
            return Example(pixels, True, manipulation_type=manipulation_type)
        return replace(Example.create_authentic(pixels), ignored=ignored)

    def _decode_masks(self, image_size: tuple[int, ...]) -> tuple[Any, Any]:
        """Return the tampered and the ignored pixels, each bool (H, W) or None."""
        instances = list(map(read_mask, self.mask_files))
        if floats := self.features[INSTANCE_MASKS].float_list.value:
            size = self.get_integer("image/height"), self.get_integer("image/width")
            height, width = size if all(size) else image_size
            if len(floats) % (height * width):
                raise DataError("its mask and its image differ in size")
            for values in self._select_tampered(np.reshape(floats, (-1, height, width))):
                instances.append(binarize_mask(values, np))
        masks = [mask for mask, _ in instances]
        ignored = [mask for _, mask in instances if mask is not None and mask.any()]
        ignored += [read_mask(file)[0] for file in self.features[IGNORED_MASK].bytes_list.value]
        if len({mask.shape for mask in masks + ignored}) > 1:
            raise DataError("its masks differ in size")
        ignored_union = np.any(ignored, axis=0)
        # Where instances overlap, an ignored pixel stays ignored, as in `parse_record`.
        union = np.any(masks, axis=0) & ~ignored_union
        return union if masks else None, ignored_union if ignored else None


@cache  # Once per process.
def _warn_about_orientation() -> None:
    message = "Labels of records with an EXIF orientation are assumed to be upright."
    logging.getLogger(__name__).warning(message)
