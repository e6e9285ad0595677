"""Running a roadseg command in a new process, to measure its wall time and peak memory. Linux only."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# A child's ru_maxrss starts from its parent's, so the child reports its own peak memory.
PROGRAM = """
import atexit
atexit.register(lambda: print(open("/proc/self/status").read()))
{prepare}
from roadseg.cli.main import main
main()
"""


@dataclass
class Measurement:
    seconds: float
    peak_mb: float
    output: str


def measure(*arguments: object, cwd: Path | str, prepare: str = "") -> Measurement:
    """Run `roadseg ARGUMENTS` in `cwd`, after the Python code `prepare`. Exit if the command fails."""
    command = [sys.executable, "-c", PROGRAM.format(prepare=prepare), *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(process.stderr)
    peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", process.stdout)[-1])
    return Measurement(seconds, peak_kb / 1024, process.stdout + process.stderr)


def timer(module: str, name: str) -> str:
    """Return code for `prepare` that sums the time spent in the method `name`, given as `Class.method`."""
    return f"""
import time, {module}
def wrap(original, total=[0.0]):
    def timed(*args, **kwargs):
        start_time = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            total[0] += time.perf_counter() - start_time
    atexit.register(lambda: print("TIMED {name}", total[0]))
    return timed
{module}.{name} = wrap({module}.{name})
"""


def timed(result: Measurement, name: str) -> float:
    return float(re.findall(rf"TIMED {name} (\S+)", result.output)[0])
