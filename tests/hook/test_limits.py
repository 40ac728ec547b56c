"""Jobs under ulimits."""

import sys

from tests.running import needs_two_cpus

FILES = "import resource, torch; print(*resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir('/proc/self/task')))"


@needs_two_cpus
def test_the_limit_on_open_files_is_raised_and_no_thread_takes_limited_address_space(launch):
    limits = ["prlimit", "--nofile=256:2000", f"--as={1 << 36}"]
    plain = launch("job.py", script=FILES, prefix=limits, command=[sys.executable]).out.split()
    # Behind the plan's back, as a job script sets them.
    run = launch(*limits, sys.executable, "job.py")
    assert run.out.split()[:2] == ["2000", "2000"] and int(run.out.split()[2]) <= int(plain[2])
    assert "the tensor allocator is off: the address space is limited" in run.err
    plan = launch("plan", "--json", prefix=limits).json()
    assert (plan["allocator"], plan["ranks"][0]["pinned"]) == ("system", False)


def test_a_thread_that_a_feature_needs_takes_little_of_a_limited_address_space(launch):
    script = """
        import ctypes
        from _cpulaunch_hook.core.safety import repeat
        def size(): return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE") >> 20
        before = size()
        repeat(lambda: report("size", size() - before))
        wait_for("size")
    """
    assert launch("job.py", script=script, prefix=["prlimit", f"--as={1 << 36}"]).value("size") < 5
