"""The MLflow pyfunc of a model file. Logged models import `load_served_model` by this name, so it must not move."""

import tempfile
from pathlib import Path

import pandas as pd
from mlflow.exceptions import MlflowException

from roadseg.errors import DataError
from roadseg.geo.gdal import create_gdal_env
from roadseg.prediction.executors import ThreadExecutor
from roadseg.prediction.jobs import OutputKind, PredictionOptions
from roadseg.prediction.model import Model
from roadseg.prediction.planning import plan_jobs
from roadseg.prediction.scene import predict_scene


class ServedModel:
    """Maps image files to the mask files that `roadseg predict` writes for them."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, model_input: pd.DataFrame) -> pd.DataFrame:
        """Predict each row.

        Args:
            model_input: The column `image` holds the content of image files of any size.

        Returns:
            The column `mask`: the content of a GeoTIFF for a TIFF or a georeferenced image, and otherwise of a PNG.

        Raises:
            MlflowException: An image is unreadable or does not fit the model. A server answers with status 400.
        """
        masks = [self._predict_file(content, f"image {row}") for row, content in enumerate(model_input["image"])]
        return pd.DataFrame({"mask": masks}, index=model_input.index)

    def _predict_file(self, content: bytes, name: str) -> bytes:
        with tempfile.TemporaryDirectory() as directory, create_gdal_env():
            # Without the suffix .vrt, the content is never opened as a VRT, which could refer to the server's files.
            path = Path(directory, name)
            path.write_bytes(content)
            try:
                jobs, errors = plan_jobs([path], Path(directory, "output"), self._model.digest, PredictionOptions())
                if errors:
                    raise DataError(errors[0])
                predict_scene(ThreadExecutor(self._model), jobs[0], on_progress=lambda pixel_count: None)
            except DataError as error:
                raise MlflowException.invalid_parameter_value(str(error).replace(str(path), name)) from error
            return jobs[0].output_paths[OutputKind.MASK].read_bytes()


def load_served_model(path: str) -> ServedModel:
    """Return the pyfunc of the model file at `path`."""
    return ServedModel(Model(path))
