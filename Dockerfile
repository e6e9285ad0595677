FROM python:3.11-slim-bookworm AS base

ENV NO_ALBUMENTATIONS_UPDATE=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    ORT_DISABLE_TELEMETRY=1 \
    DO_NOT_TRACK=1 \
    PYTHONUNBUFFERED=1

# rasterio's wheel needs libexpat. Debian keeps only a package's latest version, so a pin would soon break.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/*

# Any user id can run it, so that files in a mounted directory belong to their owner.
ENV HOME=/tmp USER=roadseg
WORKDIR /project
ENTRYPOINT ["roadseg"]

# Prediction, road graphs, diff and evaluate, without torch: docker build --target predict .
FROM base AS predict
COPY packaging/predict/pyproject.toml /src/packaging/predict/
COPY roadseg /src/roadseg
RUN pip install --no-cache-dir --no-compile /src/packaging/predict
CMD ["predict", "--help"]

# The last stage is the default target.
FROM base AS complete
COPY pyproject.toml README.md LICENSE /src/
COPY conf /src/conf
COPY roadseg /src/roadseg
RUN pip install --no-cache-dir /src
CMD ["train", "model=segnet_gate"]
