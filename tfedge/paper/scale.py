"""The sizes of the experiments. `--help` imports this module, so it must not import NumPy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    """The defaults are the paper's."""

    depth: int = 101
    short_side: int = 600
    samples: int = 120_000  # Of each pre-training run; fine-tuning takes a third as many.
    batch_size: int = 1
    optimizer: str = "sgd"
    roi_width: int = 128
    box_fit: bool = False  # Applies to the paper's model and to RGB-N.
    test_images: int = 1833
    precision: str = "float32"
    pretrained: bool = True  # Whether backbones start from ImageNet.


SCALES = {
    "full": Scale(),
    "reduced": Scale(
        depth=18,
        short_side=160,
        samples=8000,
        batch_size=16,
        optimizer="muon",
        roi_width=48,
        test_images=600,
    ),
}
