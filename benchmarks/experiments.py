"""What tracking, sweeping and comparing cost: python benchmarks/experiments.py {overhead,sweep,compare} DATA_ROOT"""

import argparse
import re
import tempfile
from pathlib import Path

from measure import measure, timed, timer

from roadseg.tracking.client import create_client, format_sqlite_uri

FAST_TRAIN_OVERRIDES = ["model=segnet_gate", "trainer.max_epochs=1", "trainer.epoch_samples=400"]
COMPARED_RUN_COUNT = 1000
TIMED_METHODS = {
    "starting the MLflow run": ("roadseg.tracking.tracker", "RunTracker.start"),
    "logging metrics, in the training thread": ("roadseg.tracking.tracker", "RunTracker.log_metrics"),
    "logging images, in the training thread": ("roadseg.tracking.tracker", "RunTracker.log_validation_image"),
    "sending metrics, in the background": ("roadseg.tracking.tracker", "RunTracker._send_metrics"),
    "sending images, in the background": ("roadseg.tracking.tracker", "RunTracker._send_images"),
    "waiting for the background thread": ("roadseg.tracking.tracker", "RunTracker.flush"),
    "finishing the MLflow run, with its model": ("roadseg.tracking.tracker", "RunTracker.finish"),
}
REPORT_EACH_JOB = """
import time, roadseg.cli.hydra_app as app
def run_job(self, config, original=app.Invocation.run_job):
    start_time = time.perf_counter()
    original(self, config)
    print("JOB", time.perf_counter() - start_time, int(open("/proc/self/statm").read().split()[1]) / 256)
app.Invocation.run_job = run_job
"""


def measure_overhead(root: Path, directory: Path) -> None:
    """Time each part of tracking in a run of 12 short epochs."""
    prepare = "".join(timer(*method) for method in TIMED_METHODS.values())
    result = measure("train", f"data.root={root}", "trainer.epoch_samples=200", cwd=directory, prepare=prepare)
    for label, (_, name) in TIMED_METHODS.items():
        print(f"{label}: {timed(result, name):.3f} s")
    print(f"the whole run: {result.seconds:.1f} s")


def measure_sweep(root: Path, directory: Path) -> None:
    """Show whether time or memory grows from job to job."""
    arguments = ["-m", "seed=range(20)", f"data.root={root}", *FAST_TRAIN_OVERRIDES]
    result = measure("train", *arguments, cwd=directory, prepare=REPORT_EACH_JOB)
    for job, (seconds, megabytes) in enumerate(re.findall(r"JOB (\S+) (\S+)", result.output), 1):
        print(f"job {job}: {float(seconds):.1f} s, {float(megabytes):.0f} MB after it")


def copy_latest_run(directory: Path, total_run_count: int) -> None:
    """Fill the store in `directory` with copies of its latest run's records, in groups of five folds."""
    client = create_client(format_sqlite_uri(directory / "mlflow.db"))
    from mlflow.entities import Metric, Param

    real_run, *other_runs = client.search_runs([client.get_experiment_by_name("roadseg").experiment_id])
    for index in range(total_run_count - 1 - len(other_runs)):
        run_id = client.create_run(real_run.info.experiment_id, tags=real_run.data.tags).info.run_id
        params = real_run.data.params | {"data.fold": str(index % 5), "optimizer.lr": str(index // 5)}
        metrics = [Metric(key, value + index % 7 / 100, 0, 0) for key, value in real_run.data.metrics.items()]
        client.log_batch(run_id, metrics, [Param(*param) for param in params.items()])
        client.set_terminated(run_id)


def measure_compare(root: Path, directory: Path) -> None:
    """Time `compare` on copies of one real run's records."""
    measure("train", f"data.root={root}", "data.fold=0", *FAST_TRAIN_OVERRIDES, cwd=directory)
    copy_latest_run(directory, COMPARED_RUN_COUNT)
    print(f"compare: {measure('compare', cwd=directory).seconds:.1f} s")


def main() -> None:
    benchmarks = {"overhead": measure_overhead, "sweep": measure_sweep, "compare": measure_compare}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("root", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[args.benchmark](args.root.absolute(), Path(directory))


if __name__ == "__main__":
    main()
