"""Tables 6 to 9: pre-training, fine-tuning and evaluation on NIST16, Columbia and CASIA."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tfedge.data.layouts import read_index
from tfedge.data.records.convert import convert_dataset
from tfedge.data.records.discovery import SUMMARY_NAME
from tfedge.data.records.reading import RecordSet
from tfedge.models.presets import CLASSICAL_METHODS
from tfedge.paper.study import Metrics, Study
from tfedge.report.tables import format_metric, format_table
from tfedge.utils.paths import AnyPath

# For each benchmark, the fine-tuning dataset and the test dataset.
BENCHMARKS = {
    "nist16": ("nist16", "nist16"),
    "columbia": ("casia2", "columbia"),
    "casia": ("casia2", "casia1"),
}
TABLE_METRICS = {7: "f1", 8: "recall", 9: "precision"}
MFCN_CROP_SIZE = 256

# The values below are from Wei et al. 2019.
FORGERY_COUNTS = {"nist16": 564, "casia2": 5123, "columbia": 180, "casia1": 921}
# Table 6 without flipping: recall, precision, F1. Its rows with flipping are "paper" below.
UNFLIPPED_RESULTS = {
    "nist16": (0.9563, 0.9217, 0.9387),
    "columbia": (0.7333, 0.7416, 0.7374),
    "casia": (0.6566, 0.4865, 0.5589),
}
# Tables 7, 8 and 9, in the order of `BENCHMARKS`.
PUBLISHED_RESULTS = {
    "f1": {
        "dct": (0.2756, 0.5199, 0.3005),
        "noi1": (0.2850, 0.5740, 0.2633),
        "blk": (0.3019, 0.5234, 0.2312),
        "cfa1": (0.1743, 0.4667, 0.2073),
        "mfcn": (0.5705, 0.6117, 0.5410),
        "rgbn": (0.9123, 0.7467, 0.5655),
        "paper": (0.9533, 0.7514, 0.5794),
    },
    "recall": {
        "dct": (0.3625, 0.4833, 0.2237),
        "noi1": (0.2938, 0.5611, 0.1748),
        "blk": (0.2562, 0.4500, 0.1705),
        "cfa1": (0.1500, 0.6278, 0.1857),
        "rgbn": (0.9437, 0.7944, 0.6515),
        "paper": (0.9563, 0.7389, 0.6608),
    },
    "precision": {
        "dct": (0.2223, 0.5626, 0.4576),
        "noi1": (0.2767, 0.5875, 0.5333),
        "blk": (0.3674, 0.6254, 0.3590),
        "cfa1": (0.2080, 0.3714, 0.2346),
        "rgbn": (0.8830, 0.7044, 0.4996),
        "paper": (0.9503, 0.7644, 0.5158),
    },
}


class Benchmarks:
    """Runs each benchmark whose datasets are all in `directories`, which is keyed by dataset."""

    def __init__(self, study: Study, directories: Mapping[str, AnyPath]) -> None:
        self.study = study
        self.names = [name for name, pair in BENCHMARKS.items() if set(pair) <= set(directories)]
        # Read now, so that an invalid directory fails before hours of training.
        self._indexes = {name: read_index(directory) for name, directory in directories.items()}
        for name, index in self._indexes.items():
            settings = {"folder": str(directories[name]), "images": len(index.entries)}
            study.register_settings(name, settings)

    def create_table(self, number: int) -> str:
        """Run the experiments of the paper's table `number`, and format them beside its results."""
        table = self._create_flip_table() if number == 6 else self._create_comparison_table(number)
        return table + self._format_deviations()

    def _create_flip_table(self) -> str:
        rows = [["Table 6: flipping", "", "recall", "precision", "F1", "quoted from the paper"]]
        metric_names = ("recall", "precision", "f1")
        for name in self.names:
            column = list(BENCHMARKS).index(name)
            flipped = [PUBLISHED_RESULTS[metric]["paper"][column] for metric in metric_names]
            for flip, published in ((False, UNFLIPPED_RESULTS[name]), (True, flipped)):
                metrics = self._evaluate_method("paper", name, flip)
                cells = [format_metric(metrics, f"box_{metric}") for metric in metric_names]
                quoted = " ".join(f"{value:.4f}" for value in published)
                rows.append([name, "flipped" if flip else "not flipped", *cells, quoted])
        return format_table(rows) + "\nOur metrics are pooled over boxes."

    def _create_comparison_table(self, number: int) -> str:
        # The paper's text describes box metrics and its values suggest pixel metrics: give both.
        metric = TABLE_METRICS[number]
        title = f"Table {number}: {metric}"
        rows = [[title, "", "pooled boxes", "best-threshold pixels", "quoted from the paper"]]
        for name in self.names:
            column = list(BENCHMARKS).index(name)
            for method, published in PUBLISHED_RESULTS[metric].items():
                metrics = self._evaluate_method(method, name)
                cells = [format_metric(metrics, f"{p}_{metric}") for p in ("box", "best_pixel")]
                rows.append([name, method, *cells, f"{published[column]:.4f}"])
        return format_table(rows)

    def _format_deviations(self) -> str:
        notes = [
            f"{name} requires --{' --'.join(dict.fromkeys(datasets))}"
            for name, datasets in BENCHMARKS.items()
            if name not in self.names
        ]
        for dataset in dict.fromkeys(item for name in self.names for item in BENCHMARKS[name]):
            count = sum(entry.tampered is not False for entry in self._indexes[dataset].entries)
            if count < 0.99 * (expected := FORGERY_COUNTS[dataset]):
                notes.append(f"{dataset} has {count} of the paper's {expected} forgeries")
        return "".join(f"\nNot reproduced: {note}." for note in notes)

    def _evaluate_method(self, method: str, benchmark: str, flip: bool = True) -> Metrics:
        training_dataset, test_dataset = BENCHMARKS[benchmark]
        examples = RecordSet.open(self._convert_dataset(test_dataset), "test").read_examples()
        return self.study.evaluate_model(
            f"{method}-on-{benchmark}{'' if flip else '-unflipped'}",
            partial(self._finetune_method, method, training_dataset, flip),
            (example for example in examples if example.tampered),
        )

    def _finetune_method(self, method: str, dataset: str, flip: bool) -> AnyPath | str:
        """Return the path of the fine-tuned model, or the name of a classical method."""
        if method in CLASSICAL_METHODS:
            return method
        scale, records = self.study.scale, (str(self._convert_dataset(dataset)),)
        settings: dict[str, Any] = {"preset": method, "records": records, "flip": flip}
        if method == "mfcn":
            # Its authors train it from ImageNet weights, without synthetic pre-training.
            settings |= {"optimizer": "adamw", "sizes": (min(MFCN_CROP_SIZE, scale.short_side),)}
            settings["rgb_weights"] = None if scale.pretrained else "random"
        else:
            settings["init"] = str(self.study.pretrain_model(method))
        name = f"{method}-{dataset}{'' if flip else '-unflipped'}"
        return self.study.train_model(name, max(1, scale.samples // 3), **settings)

    def _convert_dataset(self, dataset: str) -> AnyPath:
        directory = self.study.directory / "records" / dataset
        if not (directory / SUMMARY_NAME).exists():
            convert_dataset(self._indexes[dataset], directory, "paper")
        return directory
