"""A stand-in for `vllm serve`, which has work for as long as the file `work` exists."""

import subprocess
import time
from pathlib import Path

from ascend_kv.discovery.supervision import Membership


def has_work():
    Path("asked").touch()
    return Path("work").exists()


if __name__ == "__main__":
    Membership(None, has_work)
    worker = subprocess.Popen(["sleep", "600"])
    print(worker.pid, flush=True)
    time.sleep(600)
