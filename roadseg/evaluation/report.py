"""A self-contained HTML report with metrics, example images and, for a training run, its curves."""

import base64
import io
from dataclasses import dataclass
from importlib import resources

import jinja2
import numpy as np

from roadseg.history import (
    SELECTION_NOTE,
    History,
    describe_overfitting,
    find_best_epoch,
    find_overfit_epoch,
    get_curve,
)
from roadseg.visualization import encode_jpeg, resize_to_fit, tint_pixels

MAX_IMAGE_SIDE_PX = 512
CHART_DPI = 110
EXAMPLE_COUNT = 4  # in each section of the report
LEGEND_COLORS = {
    "true positive": (40, 220, 90),
    "false positive": (255, 30, 30),
    "false negative": (40, 130, 255),
    "nodata": (255, 0, 255),
}
METRIC_DESCRIPTIONS = {
    "f1": "F1 over pixels",
    "iou": "Intersection over union",
    "precision": "Precision",
    "recall": "Recall",
    "accuracy": "Accuracy",
    "background_accuracy": "Accuracy of predicting no road at all",
    "patch_f1": "F1 over 16x16 patches",
    "relaxed_f1": "F1, allowing 3 pixels",
    "cldice": "clDice, of centerlines",
    "apls": "APLS, of routes",
}


@dataclass(frozen=True)
class Example:
    """One image of the report.

    Attributes:
        name: The image's name.
        caption: The text after the name.
        pixels: The uint8 RGB image, of shape (H, W, 3).
        predicted: The predicted road, of shape (H, W).
        truth: The true road, which is False wherever `valid` is.
        valid: The pixels that were scored.
        has_imagery: False if `pixels` is a plain background, which the report does not show by itself.
    """

    name: str
    caption: str
    pixels: np.ndarray
    predicted: np.ndarray
    truth: np.ndarray
    valid: np.ndarray
    has_imagery: bool = True

    def render_errors(self) -> np.ndarray:
        """Return `pixels` tinted with `LEGEND_COLORS`."""
        predicted = self.predicted & self.valid
        masks = {
            "true positive": predicted & self.truth,
            "false positive": predicted & ~self.truth,
            "false negative": self.truth & ~predicted,
            "nodata": ~self.valid,
        }
        image = self.pixels
        for name, mask in masks.items():
            image = tint_pixels(image, mask, LEGEND_COLORS[name])
        return image


def format_caption(metrics: dict[str, float]) -> str:
    """Return the F1 and APLS in `metrics` as the caption of an example."""
    return ", ".join(f"{key.upper()} {metrics[key]:.3f}" for key in ("f1", "apls") if key in metrics)


def _encode_data_uri(content: bytes, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def _encode_image(image: np.ndarray) -> str:
    return _encode_data_uri(encode_jpeg(resize_to_fit(image, MAX_IMAGE_SIDE_PX)), "jpeg")


def plot_history(history: History) -> bytes:
    """Return a PNG chart of the spatial losses with their turning point, and of the validation scores."""
    from matplotlib.figure import Figure  # slow to import, and only a training run has curves

    figure = Figure(figsize=(10, 3.4))
    loss_axes, metric_axes = figure.subplots(1, 2)
    figure.subplots_adjust(left=0.06, bottom=0.14, right=0.99, top=0.9)
    for axes, title, keys in (
        (loss_axes, "Spatial loss", ["train/spatial_loss", "val/spatial_loss"]),
        (metric_axes, "Validation scores", ["val/f1", "val/iou", "val/patch_f1"]),
    ):
        for key in keys:
            if any(key in row for row in history):
                axes.plot(get_curve(history, key), ".-", label=key)
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.25)
    overfit_epoch = find_overfit_epoch(get_curve(history, "val/spatial_loss"))
    validated_count = sum("val/spatial_loss" in row for row in history)
    loss_axes.set_title(f"Spatial loss (overfitting? {describe_overfitting(overfit_epoch, validated_count)})")
    if overfit_epoch is not None:
        loss_axes.axvline(overfit_epoch, color="crimson", linestyle="--", label=f"turning point: epoch {overfit_epoch}")
    best_epoch = find_best_epoch(history)
    metric_axes.axvline(best_epoch, color="gray", linestyle=":", label=f"exported: epoch {best_epoch}")
    loss_axes.legend()
    metric_axes.legend(loc="lower right")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=CHART_DPI)
    return buffer.getvalue()


def render_report(
    title: str,
    warning: str | None,
    scores: dict[str, float],
    intervals: dict[str, list[float]],
    facts: dict[str, str],
    chart: bytes | None,
    examples: dict[str, list[Example]],
) -> str:
    """Render the report. All text is escaped.

    Args:
        title: The heading.
        warning: Text to highlight above the metrics.
        scores: The metrics. Keys that `METRIC_DESCRIPTIONS` lacks are not shown.
        intervals: The metrics' confidence intervals, where they have one.
        facts: The rows of the "Details" table.
        chart: A training run's curves, from `plot_history`.
        examples: The example images, by section heading.

    Returns:
        The HTML page.
    """
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    metric_rows = [
        (description, key, scores[key], intervals.get(key))
        for key, description in METRIC_DESCRIPTIONS.items()
        if key in scores
    ]
    return jinja2.Template(template, autoescape=True).render(
        title=title,
        warning=warning,
        metric_rows=metric_rows,
        has_intervals=bool(intervals),
        facts=facts,
        plot=_encode_data_uri(chart, "png") if chart else None,
        selection_note=SELECTION_NOTE if chart and scores else None,
        examples=examples,
        legend_colors=LEGEND_COLORS,
        encode_image=_encode_image,
    )
