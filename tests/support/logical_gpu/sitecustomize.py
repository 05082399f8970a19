"""On PYTHONPATH, this makes a Ray worker that is assigned a GPU train on the CPU instead."""

import os
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    from brainmgf.execution import runner

    is_vectorised = os.environ["LOGICAL_GPU"] == "vectorised"
    runner.open_gpu = lambda: runner.Processor(is_vectorised=is_vectorised, name="logical")
