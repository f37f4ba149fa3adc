"""Tables 1, 3 and 4: average precision on synthetic splices."""

from tfedge.paper.study import Study
from tfedge.report.tables import format_metric, format_table

TITLES = {1: "edge kernels", 3: "NMS threshold", 4: "RoI max pooling"}
# Each row has a label, a key of `RUNS`, an NMS threshold if it is not 0.5, and the paper's AP.
ROWS: dict[int, list[tuple[str, str, float | None, str]]] = {
    1: [
        ("LoG", "log", None, "0.7400"),
        ("LoG + Px", "log-px", None, "0.7635"),
        ("LoG + Py", "log-py", None, "0.7582"),
        ("LoG + Px + Py", "paper", None, "0.8100"),
        ("the same, another seed", "paper-seed-1", None, "-"),
    ],
    3: [
        ("0.3", "paper", 0.3, "0.8066"),
        ("0.4", "paper", 0.4, "0.8084"),
        ("0.5", "paper", None, "0.8100"),
        ("0.6", "paper", 0.6, "0.8056"),
        ("0.7", "paper", 0.7, "0.7966"),
    ],
    4: [
        ("RGB-N, max pooling", "rgbn-max-pool", None, "0.7645"),
        ("RGB-N", "rgbn", None, "0.7837"),
        ("paper, max pooling", "paper-max-pool", None, "0.7459"),
        ("paper", "paper", None, "0.8100"),
    ],
}


def create_ablation_table(study: Study, number: int) -> str:
    """Run the experiments of the paper's table `number`, and format them beside its results."""
    title = f"Table {number}: {TITLES[number]}"
    rows = [[title, "our box AP (95% interval)", "quoted from the paper"]]
    for label, run_name, nms_iou, published_ap in ROWS[number]:
        metrics = study.evaluate_on_synthetic(run_name, nms_iou)
        rows.append([label, format_metric(metrics, "box_ap"), published_ap])
    return format_table(rows)
