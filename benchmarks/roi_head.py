"""Measures the AP of the RoI head's boxes after NMS, without the mask or the image-level score.

python -m benchmarks.roi_head DATA...
"""

import sys

import numpy as np
import tensorflow as tf

import tfedge
from tfedge.data.layouts import read_index
from tfedge.data.layouts.loading import load_entries
from tfedge.evaluation.metrics import compute_average_precision, match_boxes
from tfedge.inference.local import create_graph_function
from tfedge.ops.nms import apply_nms
from tfedge.preprocessing.resizing import resize_example


def main() -> None:
    model = tfedge.load_model()

    @create_graph_function
    def predict_regions(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = model(images)
        return apply_nms(
            outputs["boxes"], outputs["box_scores"], model.config.nms_iou, model.config.max_regions
        )

    for dataset_path in sys.argv[1:]:
        scores, matches, ground_truth_count = [], [], 0
        # In some layouts only the mask determines the label, so filter after loading.
        for _, loaded in load_entries(read_index(dataset_path).entries):
            if not loaded.tampered or loaded.boxes is None:
                continue
            example = resize_example(loaded, model.config.sizing)
            boxes, box_scores = (
                tensor[0].numpy() for tensor in predict_regions(example.pixels[None])
            )
            assert example.boxes is not None
            scores.append(box_scores)
            matches.append(match_boxes(boxes, example.boxes))
            ground_truth_count += len(example.boxes)
        precision = compute_average_precision(
            np.concatenate(scores), np.concatenate(matches), ground_truth_count
        )
        print(f"{dataset_path}: AP {precision:.3f}")


if __name__ == "__main__":
    main()
