"""Plots ROC and precision-recall curves, and robustness as in the paper's Figure 6."""

from collections.abc import Mapping

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn import metrics

from tfedge.errors import DataError
from tfedge.evaluation.degradations import DEGRADATION_LEVELS, Degradation
from tfedge.evaluation.evaluator import Evaluator
from tfedge.report.tables import METRIC_LABELS, NO_DEGRADATION, RobustnessMetrics
from tfedge.report.tagged_png import write_tagged_png
from tfedge.utils.paths import AnyPath
from tfedge.utils.text import escape_unprintable

PLOT_METRICS = ("best_pixel_f1", "pixel_auc", "box_f1", "image_auc", "recall", "false_alarm_rate")
MAX_ROW_COUNT = 3


def plot_robustness(path: AnyPath, runs: RobustnessMetrics) -> None:
    """Write a PNG with a row of plots per metric, and a column per degradation type."""
    baseline = runs[NO_DEGRADATION]
    keys = [key for key in PLOT_METRICS if key in set().union(*baseline.values())][:MAX_ROW_COUNT]
    figure = Figure((11, 0.6 + 2.2 * len(keys)), layout="constrained")
    column_count, lines = len(DEGRADATION_LEVELS), {}
    grid = figure.subplots(len(keys), column_count, sharex="col", sharey=True, squeeze=False)
    for key, row in zip(keys, grid, strict=True):
        row[0].set(ylabel=METRIC_LABELS[key].strip(), ylim=(0, 1))
        for (family, levels), axes in zip(DEGRADATION_LEVELS.items(), row, strict=True):
            level_runs = [baseline, *(runs[str(Degradation(family, level))] for level in levels)]
            tick_labels = [NO_DEGRADATION, *map(str, levels)]
            for index, method in enumerate(baseline):
                values = [run[method].get(key, np.nan) for run in level_runs]
                (lines[method],) = axes.plot(tick_labels, values, f"o-C{index % 10}")
            axes.set_xlabel(family)
            axes.label_outer()
            axes.grid(alpha=0.3)
    _write_figure(path, figure, lines, 5)


def plot_curves(path: AnyPath, evaluators: Mapping[str, Evaluator]) -> None:
    """Write a PNG of each method's image-level curves, with a dot at its threshold."""
    figure, lines = Figure((10, 5 + 0.25 * len(evaluators)), layout="constrained"), {}
    roc_axes, precision_axes = figure.subplots(1, 2)
    roc_axes.set(title="ROC", xlabel="false-alarm rate", ylabel="recall")
    precision_axes.set(title="Precision-recall", xlabel="recall", ylabel="precision")
    roc_axes.plot((0, 1), (0, 1), ":", color="gray")
    for index, (method, evaluator) in enumerate(evaluators.items()):
        rows = [row for row in evaluator.list_image_rows() if row["score"] is not None]
        labels, color = np.array([row["label"] == "tampered" for row in rows]), f"C{index % 10}"
        if len(set(labels)) < 2:
            continue
        scores, predicted = (np.array([row[key] for row in rows]) for key in ("score", "predicted"))
        auc = metrics.roc_auc_score(labels, scores)
        average_precision = metrics.average_precision_score(labels, scores)
        name = (
            f"{method}: AUC {auc:.3f}, AP {average_precision:.3f}, dot at {evaluator.threshold:g}"
        )
        (lines[name],) = roc_axes.plot(*metrics.roc_curve(labels, scores)[:2], color)
        precisions, recalls, _ = metrics.precision_recall_curve(labels, scores)
        precision_axes.plot(recalls, precisions, color, drawstyle="steps-post")
        roc_axes.plot(predicted[~labels].mean(), predicted[labels].mean(), f"o{color}")
        if predicted.any():
            precision_axes.plot(predicted[labels].mean(), labels[predicted].mean(), f"o{color}")
    if not lines:
        raise DataError("--curves requires scores of both tampered and untouched images")
    for axes in figure.axes:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.3)
    _write_figure(path, figure, lines, 1)


def _write_figure(
    path: AnyPath, figure: Figure, lines: Mapping[str, Line2D], legend_column_count: int
) -> None:
    names = map(escape_unprintable, lines)
    figure.legend(
        lines.values(), names, loc="outside upper center", ncols=legend_column_count, frameon=False
    )
    for text in figure.legends[0].get_texts():
        text.set_parse_math(False)  # A model's path may contain dollar signs.
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    write_tagged_png(path, np.asarray(canvas.buffer_rgba())[..., :3], "plot")
