"""The end of a run: its model file, its scores and its report."""

import time
from copy import deepcopy
from dataclasses import replace
from typing import Any

import onnx

from roadseg import atomic
from roadseg.evaluation.metrics import compute_intervals, compute_metrics, sum_counts
from roadseg.evaluation.report import EXAMPLE_COUNT, plot_history, render_report
from roadseg.history import History, find_best_epoch, find_overfit_epoch, get_curve
from roadseg.prediction.metadata import ModelMetadata
from roadseg.training.datamodule import RoadDataModule
from roadseg.training.export import export_network, open_exported_model
from roadseg.training.initial_model import InitialModel
from roadseg.training.module import RoadSegmentationModule
from roadseg.training.provenance import Provenance, set_properties
from roadseg.training.regions import convert_scale, get_whole_views
from roadseg.training.run_directory import RunDirectory
from roadseg.training.scoring import compute_overlap_metrics, count_region, evaluate_model, predict_region
from roadseg.training.summary import LEAK_WARNING, describe_epochs, describe_other_scores, render_comparison_grid
from roadseg.visualization import encode_jpeg

MIN_FINISHING_TIME_S = 1.0
FINISHING_TIME_PER_START_UP_TIME = 0.12  # the export and the report slow down with the machine, as start-up does
MAX_START_UP_TIME_S = 20


def export_model(module: RoadSegmentationModule, metadata: ModelMetadata, provenance: Provenance) -> onnx.ModelProto:
    """Return the model file of `module`."""
    is_lightweight = bool(getattr(module.network, "lightweight", False))
    model = export_network(module.network, replace(metadata, lightweight=is_lightweight, crs_aligned=True))
    set_properties(model, provenance.to_properties())
    return model


def adapt_initial_model(initial: InitialModel, metadata: ModelMetadata) -> onnx.ModelProto:
    """Return a copy of the initial model that reads imagery as `metadata` says, at the scale that it was trained at."""
    model = deepcopy(initial.model)
    scale = convert_scale(initial.metadata, metadata.pixel_size_m)
    lightweight, crs_aligned = initial.metadata.lightweight, initial.metadata.crs_aligned
    metadata = replace(metadata, scale=scale, lightweight=lightweight, crs_aligned=crs_aligned)
    set_properties(model, metadata.to_properties())
    return model


def write_results(
    run: RunDirectory,
    model: onnx.ModelProto,
    initial_model: onnx.ModelProto | None,
    datamodule: RoadDataModule,
    history: History,
    report_fields: dict[str, str],
) -> dict[str, Any]:
    """Score the model, and write `model.onnx`, `validation.jpg`, `curves.png` and `report.html`.

    Args:
        run: The run directory.
        model: The trained model.
        initial_model: The model that was fine-tuned. It is written in place of `model` if its validation F1 is higher.
        datamodule: The data.
        history: The metrics of each epoch.
        report_fields: Text about the data, by heading, for the report.

    Returns:
        The content of `metrics.json`.
    """
    index, views = datamodule.index, datamodule.val_views
    predictor = open_exported_model(model, str(run.path))
    counts, examples = evaluate_model(predictor, index, views)
    extra_metrics: dict[str, Any] = {}
    if initial_model and views:
        initial_predictor = open_exported_model(initial_model, "the initial model")
        initial_scores = compute_overlap_metrics(initial_predictor, index, views)
        extra_metrics = {f"initial/{name}": value for name, value in initial_scores.items()}
        extra_metrics["exported_initial_model"] = initial_scores["f1"] > compute_metrics(sum_counts(counts))["f1"]
        if extra_metrics["exported_initial_model"]:
            model, predictor = initial_model, initial_predictor
            counts, examples = evaluate_model(predictor, index, views)
    atomic.write_file(run.path / "model.onnx", model.SerializeToString())
    if test_index := datamodule.test_index:
        test_counts, _ = evaluate_model(predictor, test_index, get_whole_views(test_index))
        extra_metrics |= {f"test/{name}": value for name, value in compute_metrics(sum_counts(test_counts)).items()}
    scores = compute_metrics(sum_counts(counts)) if counts else {}
    metrics = scores | {
        "best_epoch": find_best_epoch(history) if history else None,
        "overfit_epoch": find_overfit_epoch(get_curve(history, "val/spatial_loss")),
        **extra_metrics,
    }

    if examples:
        grid = render_comparison_grid([(item.pixels, item.truth, item.predicted) for item in reversed(examples)])
        atomic.write_file(run.path / "validation.jpg", encode_jpeg(grid))
    worst_count = (len(examples) + 1) // 2
    groups = {"Worst validation images": examples[:worst_count], "Best validation images": examples[worst_count:][::-1]}
    warning = LEAK_WARNING if datamodule.data_config.leaky_split else None
    report_fields = report_fields | {
        "Epochs": describe_epochs(metrics, len(history)),
        "Working scale": f"{datamodule.metadata.scale:g} (the factor by which images are resized for the network)",
    }
    report_fields |= describe_other_scores(metrics)
    chart = plot_history(history) if history else None
    if chart:
        atomic.write_file(run.path / "curves.png", chart)
    report = render_report(run.name, warning, scores, compute_intervals(counts), report_fields, chart, groups)
    atomic.write_file(run.path / "report.html", report)
    return metrics


def estimate_export_duration_s(
    module: RoadSegmentationModule, datamodule: RoadDataModule, start_up_s: float, scores_initial_model: bool
) -> float:
    """Return the seconds that a run needs after its last step, from timing the scoring of one region."""
    fixed_s = MIN_FINISHING_TIME_S + FINISHING_TIME_PER_START_UP_TIME * min(start_up_s, MAX_START_UP_TIME_S)
    test_views = get_whole_views(datamodule.test_index) if datamodule.test_index else []
    if not (datamodule.val_views or test_views):
        return fixed_s
    index = datamodule.test_index if datamodule.test_index and not datamodule.val_views else datamodule.index
    view = max(
        datamodule.epoch_val_views or datamodule.val_views or test_views, key=lambda view: view.region.pixel_count
    )
    # The exported model is timed, because some networks take twice as long in ONNX Runtime as in torch.
    model = open_exported_model(export_network(deepcopy(module.network), datamodule.metadata), "the untrained model")
    for _ in range(2):  # the first pass warms up
        start_time = time.perf_counter()
        scored = predict_region(model, index, view)
        prediction_s = time.perf_counter() - start_time
        count_region(index, view, scored._replace(predicted=scored.road))
    scoring_s = time.perf_counter() - start_time
    val_count, test_count = (
        sum(other.region.pixel_count for other in views) / view.region.pixel_count
        for views in (datamodule.val_views, test_views)
    )
    initial_s = prediction_s * val_count if scores_initial_model else 0
    return fixed_s + scoring_s * (val_count + test_count + EXAMPLE_COUNT) + initial_s
