"""Process-wide setup for a command: the console, signals and the garbage collector."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import signal
import sys
import warnings

from roadseg.telemetry import disable_telemetry

# These loggers advertise products, or repeat what roadseg prints.
NOISY_TRAINING_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.fabric.utilities.distributed",
    "lightning.fabric.utilities.rank_zero",
    "lightning_utilities.core.rank_zero",
    "huggingface_hub.utils._http",
)
OPENMP_SPIN_COUNT = 3000  # by default, a waiting thread spins for so long that it starves the others on a busy machine
M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_MAX = -4


class ConsoleHandler(logging.Handler):
    """Print information to stdout and warnings to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`."""
        from tqdm import tqdm  # imported late, so that --help stays fast

        stream, prefix = (sys.stderr, "warning: ") if record.levelno >= logging.WARNING else (sys.stdout, "")
        tqdm.write(prefix + record.getMessage(), stream)
        stream.flush()


def configure_logging() -> None:
    """Print roadseg's log, and hide the libraries' advertisements and warnings that users cannot act on."""
    logger = logging.getLogger("roadseg")
    logger.handlers = [ConsoleHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Dataset has no geotransform")


def configure_process() -> None:
    """Apply every process-wide setting of the command line. Worker processes call it too."""
    disable_telemetry()
    configure_logging()
    gc.set_threshold(100_000)  # by default, the collector runs hundreds of times while the libraries load
    atexit.register(gc.freeze)  # its last passes at exit would take seconds
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # submitit has a handler of its own
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # the encoding of a pipe may lack a character of a file name
        sys.stdout.reconfigure(errors="backslashreplace")


def configure_training_process() -> None:
    """Apply the process-wide settings of a process that trains: a job of a sweep, or one of DDP's workers."""
    configure_process()
    keep_freed_memory()
    os.environ.setdefault("GOMP_SPINCOUNT", str(OPENMP_SPIN_COUNT))  # read when torch is imported
    for name in NOISY_TRAINING_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed activation to the system. Faulting it in again takes a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_MAX, 0)
