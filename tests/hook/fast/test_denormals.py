from importlib.util import find_spec
from pathlib import Path

import pytest

EARLIER_THREADS = """
import ctypes, importlib.util, os
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
runtime = ctypes.CDLL(os.path.join(folder, "lib", "libgomp.so.1"), os.RTLD_GLOBAL)
runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
import torch
def left():
    return int((torch.full((1 << 18,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())
before = left()
torch.optim.SGD([torch.zeros(1)], 0.1).step()
print(before, left())
"""


def test_denormals_go_in_threads_that_were_there_before_torch(launch):
    if not (Path(find_spec("torch").origin).parent / "lib" / "libgomp.so.1").exists():
        pytest.skip("this torch brings no libgomp.so.1")
    flags = "--flush-denormals", "--omp", "gnu", "--threads", "2", "--env", "MKL_DYNAMIC=false"
    assert launch(*flags, "job.py", script=EARLIER_THREADS).succeeds().out.split() == [str(1 << 17), "0"]
