"""Formats evaluation metrics as tables for a terminal."""

from collections.abc import Mapping, Sequence

from tfedge.utils.text import escape_unprintable

type RobustnessMetrics = Mapping[str, Mapping[str, Mapping]]  # By degradation, then by method.

NO_DEGRADATION = "none"
METRIC_LABELS = {
    "tampered": "tampered images",
    "detected": "  called tampered",
    "recall": "  recall",
    "untouched": "untouched images",
    "false_alarms": "  called tampered",
    "false_alarm_rate": "  false-alarm rate",
    "image_auc": "image AUC",
    "recall_at_5%": "recall at 5% false alarms",
    "recall_at_1%": "recall at 1% false alarms",
    "pixel_f1": "pixel F1 at 0.5",
    "best_pixel_f1": "best-threshold pixel F1",
    "pixel_auc": "pixel AUC",
    "box_ap": "box AP at IoU 0.5",
    "box_precision": "pooled box precision",
    "box_recall": "pooled box recall",
    "box_f1": "pooled box F1",
}
PER_TYPE_METRICS = ("tampered", "recall", "image_auc", "pixel_f1", "best_pixel_f1", "box_ap")
ROBUSTNESS_KEYS = ("best_pixel_f1", "pixel_f1", "pixel_auc", "box_f1", "recall", "false_alarm_rate")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Left-align the cells of `rows` in columns."""
    cells = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_metric(metrics: Mapping, key: str) -> str:
    """Format `metrics[key]` with its interval in `metrics["intervals"]`; a dash if it is absent."""
    if isinstance(value := metrics.get(key, "-"), int | str):
        return str(value)
    interval = metrics.get("intervals", {}).get(key)
    return f"{value:.3f}" + (" ({:.2f}-{:.2f})".format(*interval) if interval else "")


def format_comparison(metrics_by_method: Mapping[str, Mapping]) -> str:
    """Format a table with a row per metric and a column per method."""
    columns = metrics_by_method.values()
    keys = dict.fromkeys(key for metrics in columns for key in metrics)
    rows = [["", *metrics_by_method]]
    for metric, metric_label in METRIC_LABELS.items():
        for key in keys:
            prefix, _, manipulation_type = key.partition("/")
            if prefix == metric and (not manipulation_type or metric in PER_TYPE_METRICS):
                label = f"    {manipulation_type}" if manipulation_type else metric_label
                rows.append([label, *(format_metric(metrics, key) for metrics in columns)])
    return format_table(rows) + "\nBrackets hold 95% intervals."


def format_robustness(runs: RobustnessMetrics) -> str:
    """Format one table per metric, with a row per degradation and a column per method."""
    tables = []
    for key in ROBUSTNESS_KEYS:
        if methods := [name for name, metrics in runs[NO_DEGRADATION].items() if key in metrics]:
            rows = [[METRIC_LABELS[key].strip(), *methods]]
            for degradation, run in runs.items():
                rows.append([degradation, *(format_metric(run[method], key) for method in methods)])
            tables.append(format_table(rows))
    return "\n\n".join(tables)
