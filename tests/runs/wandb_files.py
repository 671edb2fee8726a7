"""Reads what W&B would upload from a run's `.wandb` file."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

BLOCK = 32768


def records(path):
    """The file is a LevelDB log: after a 7-byte header, chunks that never cross a block's end."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""


def offline_run(folder):
    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    found = list(records(path))

    def plain(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    run = next(record.run for record in found if record.HasField("run"))
    return SimpleNamespace(
        run=run,
        files=path.parent / "files",
        config=plain(run.config.update),
        history=[plain(record.history.item) for record in found if record.HasField("history")],
        summary=plain(item for record in found for item in record.summary.update),
        artifacts=[record.artifact for record in found if record.HasField("artifact")],
        exit_codes=[record.exit.exit_code for record in found if record.HasField("exit")],
    )
