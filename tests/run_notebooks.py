"""Execute every notebook with nbdev, in parallel where the notebooks are independent.

Each notebook runs in its own process, forked from this one after it has imported `red` and its libraries.
"""

import gc
import importlib
import multiprocessing
import os
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from nbdev.test import test_nb as execute_notebook

import red
from red.process import tune_process

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parent.parent / "nbs"
WORKER_COUNT = 2
LAZILY_IMPORTED_LIBRARIES = ["matplotlib.backends.backend_agg", "matplotlib_inline", "pytorch_grad_cam"]
CONTEXT = multiprocessing.get_context("fork")


def list_notebooks():
    """Return the source notebooks; run directories hold executed copies, which lie deeper."""
    paths = [*NOTEBOOK_DIRECTORY.glob("*.ipynb"), *NOTEBOOK_DIRECTORY.glob("[!.]*/*.ipynb")]
    return sorted(paths)


def preload_modules():
    """Import what the notebooks share, and freeze it so that no child's garbage collector copies it."""
    tune_process()
    gc.disable()
    module_names = [module.name for module in pkgutil.walk_packages(red.__path__, "red.")]
    for name in [*module_names, *LAZILY_IMPORTED_LIBRARIES]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def run_in_child(path):
    multiprocessing.set_start_method(None, force=True)  # the notebook gets the platform's default
    torch.manual_seed(0)
    passed, _ = execute_notebook(path)
    status = "ok" if passed else "FAILED"
    cpu_seconds = sum(os.times()[:4])  # with those of its subprocesses
    print(f"{status:6} {cpu_seconds:5.1f} CPU s  {path.relative_to(NOTEBOOK_DIRECTORY)}")
    sys.exit(0 if passed else 1)


def run_in_order(paths):
    """Execute the notebooks `paths` one after another, and return those that failed."""
    failures = []
    for path in paths:
        process = CONTEXT.Process(target=run_in_child, args=(path,))
        process.start()
        process.join()
        if process.exitcode != 0:
            failures.append(path)
    return failures


def main():
    preload_modules()
    from red.paper.reproduce import STAGES

    paths = [Path(argument).resolve() for argument in sys.argv[1:]] or list_notebooks()
    stages = [path for path in paths if path.stem in STAGES]  # these share one run directory
    jobs = [stages, *([path] for path in paths if path not in stages)]
    with ProcessPoolExecutor(WORKER_COUNT, CONTEXT) as executor:
        failures = [path for job_failures in executor.map(run_in_order, jobs) for path in job_failures]
    if failures:
        sys.exit("Failed notebooks:\n" + "\n".join(map(str, failures)))
    print(f"{len(paths)} notebooks passed.")


if __name__ == "__main__":
    main()
