"""What the benchmarks share: running the command as a user does, and watching it."""

import csv
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from huggingface_hub.constants import HF_HOME
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from ssd_lightning.hardware import best_accelerator
from ssd_lightning.runs.provenance import environment


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # the most that the command and its children held at once; shared pages count once


def ssd(*arguments, cache, until=lambda seconds: False, status=0):
    """Runs the command with the folder `cache` as the user's, to its end or until `until` is true of its age."""
    command = [sys.executable, "-m", "ssd_lightning", *map(str, arguments)]
    start, peak, looked = time.perf_counter(), 0, 0
    process = psutil.Popen(command, env=variables(cache), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        age = time.perf_counter() - start
        if until(age):
            process.terminate()
            process.wait()
            return Cost(age, peak / 1e9)
        if age - looked > (2 if age > 30 else 0.5):
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak, looked = max(peak, sum(member.memory_full_info().pss for member in family)), age
        time.sleep(0.02 if age < 30 else 0.2)
    assert process.returncode == status, f"{command} failed"
    return Cost(time.perf_counter() - start, peak / 1e9)


def composed(*overrides):
    """The resolved config of `ssd train` with these overrides."""
    with initialize_config_module("ssd_lightning.conf", version_base="1.3"):
        return OmegaConf.to_container(compose("train", list(overrides)))


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def print_head(*columns):
    machine = environment(best_accelerator())
    print(f"{machine['cpu']}, {machine['threads']} threads, GPUs: {machine['gpus']}, torch {torch.__version__}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def variables(cache):
    """Weights that have been downloaded stay so: a cold cache is one without maps."""
    return os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": HF_HOME, "WANDB_MODE": "offline"}
