"""Python subprocesses that are forked from a server which has imported the large libraries once.

A new interpreter spends longer on importing torch than most tests spend on their work. The server never
imports `red`, so each subprocess imports its own, from its own PYTHONPATH.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED_MODULES = [
    "cv2",
    "cyclopts",
    "ipykernel.kernelapp",
    "pandas",
    "pydantic",
    "pytorch_grad_cam",
    "scipy.stats",
    "seaborn",
    "sklearn.metrics",
    "sklearn.tree",
    "timm",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def _run_interpreter(arguments, environment, working_directory, output_paths, started):
    os.setpgid(0, 0)  # Jupyter signals a kernel's whole process group
    started.set()
    gc.freeze()  # a collection would otherwise copy every page of the server's objects
    multiprocessing.set_start_method(None, force=True)
    os.chdir(working_directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for stream, path in zip((sys.stdout, sys.stderr), output_paths):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
        stream.reconfigure(encoding=environment.get("PYTHONIOENCODING"), errors=stream.errors)
    assert "red" not in sys.modules
    option, target, *rest = arguments
    sys.argv = [option, *rest]
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


class ForkedPython:
    """`python -m MODULE ...` or `python -c CODE ...`, with the interface of `subprocess.Popen`."""

    stdin = stdout = stderr = None

    def __init__(self, arguments, env=None, cwd=None, output_paths=()):
        started = CONTEXT.Event()
        options = (dict(env or os.environ), cwd or os.getcwd(), output_paths, started)
        self.process = CONTEXT.Process(target=_run_interpreter, args=(list(map(str, arguments)), *options))
        self.process.start()
        assert started.wait(timeout=600)
        self.pid = self.process.pid

    def poll(self):
        return self.process.exitcode

    def wait(self):
        self.process.join()
        return self.process.exitcode

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def terminate(self):
        self.process.terminate()

    def kill(self):
        self.process.kill()


def run_python(*arguments, env=None, cwd=None):
    """Run `ForkedPython` to its end, and return its exit code and its output as text."""
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        return_code = ForkedPython(arguments, env, cwd, output_paths).wait()
        stdout, stderr = (path.read_text("utf-8", "replace") for path in output_paths)
    return subprocess.CompletedProcess(arguments, return_code, stdout, stderr)
