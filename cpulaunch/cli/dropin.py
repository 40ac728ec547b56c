"""The flags of torchrun, run_cpu and ipexrun, and the variables that torchrun reads, as settings of ours."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Optional

from cpulaunch.errors import UserError, shown
from cpulaunch.model import Note
from cpulaunch.process import signals
from cpulaunch.settings import NODE_SETTINGS, OPTIONS, Settings, from_variables
from cpulaunch.settings.option import choice

TORCHRUN, RUN_CPU, IPEXRUN = "torchrun", "run_cpu", "ipexrun"
_POD_INDEX = "JOB_COMPLETION_INDEX"  # Kubernetes numbers the pods of an indexed Job


class Effect(NamedTuple):
    """Settings as a user would type them, or why the flag cannot be honoured."""

    texts: Mapping[str, str] = {}
    unmet: str = ""


Rule = Callable[[str], Effect]  # raises ValueError("cause; fix")


class Foreign(NamedTuple):
    flags: str
    tool: str  # the first of the three that has it
    arity: int
    rule: Rule


def _sets(**texts: str) -> Rule:
    return lambda value: Effect(texts)


def _cannot(reason: str) -> Rule:
    return lambda value: Effect(unmet=reason)


def _becomes(name: str, unset: tuple[str, ...] = ()) -> Rule:
    """The same value under our name. `unset` are the other tool's ways to say "not given"."""
    return lambda value: Effect({} if value.strip() in ("", *unset) else {name: value})


def _one_of(**rules: Rule) -> Rule:
    return lambda value: rules[choice(*rules)(value)](value)


_ALREADY_SO = _sets()
_WITHOUT_NUMACTL = _sets(numactl="off", memory="none")


def _ranks(value: str) -> Effect:
    word = value.strip().lower()
    if word in ("gpu", "xpu"):
        raise ValueError(f"{word} counts devices, and these ranks run on CPUs; use a number, or --ddp socket")
    return Effect({"ddp": {"cpu": "core", "auto": "core", "0": "numa"}.get(word, value)})


def _streams(unmet: str) -> Rule:
    def rule(value: str) -> Effect:
        if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", "".join(value.split()), re.ASCII):
            raise ValueError(f"{shown(value)} names no streams; use 0 to 3, or a list like 0:1,1:3")
        return Effect(unmet="" if value.strip() == "0" else unmet)

    return rule


def _signals(value: str) -> Effect:
    others = [name for name in value.upper().replace(",", " ").split() if not signals.named(name) & signals.RELAYED]
    return Effect(unmet=f"{shown(' '.join(others))} cannot be passed on to the ranks" if others else "")


def _one_instance(value: str) -> Effect:
    if re.search(r"\d\s*[,-]", value):
        raise ValueError("a launch starts all instances or one; give one index, and launch once for each")
    return _becomes("only_rank", unset=("-1",))(value)


_TEE_UNMET = "output goes to files only with --log-dir DIR"
_CROSSING = "instances cross NUMA nodes only where fewer would fit otherwise; give --ninstances to prevent it"
_NO_FILTERS = _cannot("lines are not copied by filter; use --log-dir DIR and grep")
_NO_CCL = _cannot("ranks talk over gloo, and no cores are kept for oneCCL")

TABLE = (
    Foreign("--nproc-per-node --nproc", TORCHRUN, 1, _ranks),
    Foreign("--nnode", TORCHRUN, 1, _becomes("nnodes")),
    Foreign("--standalone", TORCHRUN, 0, _ALREADY_SO),
    Foreign("--shutdown-timeout", TORCHRUN, 1, _becomes("grace")),
    Foreign("--local-ranks-filter", TORCHRUN, 1, _becomes("show_ranks")),
    Foreign("--tee -t", TORCHRUN, 1, _streams(_TEE_UNMET)),
    Foreign("--redirects -r", TORCHRUN, 1, _streams("output is still shown; see --show-ranks and --log-dir")),
    Foreign("--signals-to-handle", TORCHRUN, 1, _signals),
    Foreign("--monitor-interval", TORCHRUN, 1, _ALREADY_SO),
    Foreign("--start-method", TORCHRUN, 1, _one_of(spawn=_ALREADY_SO, fork=_ALREADY_SO, forkserver=_ALREADY_SO)),
    Foreign("--run-path --use-env", TORCHRUN, 0, _ALREADY_SO),
    Foreign("--duplicate-stdout-filters --duplicate-stderr-filters", TORCHRUN, 1, _NO_FILTERS),
    Foreign("--logs-specs", TORCHRUN, 1, _cannot("torchrun's log plug-ins are not loaded; use --log-dir DIR")),
    Foreign("--event-log-handler", TORCHRUN, 1, _cannot("no elastic events are recorded")),
    Foreign("--numa-binding", TORCHRUN, 1, _cannot("it follows GPUs; each rank is bound to its own cores")),
    Foreign("--virtual-local-rank", TORCHRUN, 0, _cannot("it is for GPUs; LOCAL_RANK keeps its real value")),
    Foreign("--ninstances", RUN_CPU, 1, _becomes("instances", unset=("-1", "0"))),
    Foreign("--ncores-per-instance --ncore-per-instance", RUN_CPU, 1, _becomes("cores_per_rank", ("-1", "0"))),
    Foreign("--rank --instance-idx", RUN_CPU, 1, _one_instance),
    Foreign("--node-id --nodes-list", RUN_CPU, 1, _becomes("numa_nodes", unset=("-1",))),
    Foreign("--core-list --cores-list", RUN_CPU, 1, _becomes("cpus")),
    Foreign("--latency-mode", RUN_CPU, 0, _sets(cores_per_rank="4")),
    Foreign("--throughput-mode", RUN_CPU, 0, _sets(instances="numa")),
    Foreign("--multi-instance", RUN_CPU, 0, _ALREADY_SO),
    Foreign("--skip-cross-node-cores --bind-numa-node", RUN_CPU, 0, _cannot(_CROSSING)),
    Foreign("--use-logical-core --use-logical-cores", RUN_CPU, 0, _sets(smt="on")),
    Foreign("--enable-tcmalloc", RUN_CPU, 0, _sets(allocator="tcmalloc")),
    Foreign("--enable-jemalloc", RUN_CPU, 0, _sets(allocator="jemalloc")),
    Foreign("--use-default-allocator", RUN_CPU, 0, _sets(allocator="system")),
    Foreign("--disable-iomp", RUN_CPU, 0, _sets(omp="gnu")),
    Foreign("--disable-numactl", RUN_CPU, 0, _WITHOUT_NUMACTL),
    Foreign("--disable-taskset", RUN_CPU, 0, _ALREADY_SO),
    Foreign("--log-path", RUN_CPU, 1, _becomes("log_dir")),
    Foreign("--log-file-prefix", RUN_CPU, 1, _cannot("log files are named by rank; choose --log-dir DIR")),
    Foreign("--nprocs-per-node", IPEXRUN, 1, _ranks),
    Foreign("--distributed", IPEXRUN, 0, _ALREADY_SO),
    Foreign("--use-e-cores", IPEXRUN, 0, _sets(efficiency_cores="on")),
    Foreign(
        "--memory-allocator",
        IPEXRUN,
        1,
        _one_of(
            auto=_ALREADY_SO,
            default=_sets(allocator="system"),
            tcmalloc=_becomes("allocator"),
            jemalloc=_becomes("allocator"),
        ),
    ),
    Foreign(
        "--omp-runtime",
        IPEXRUN,
        1,
        _one_of(auto=_ALREADY_SO, default=_sets(omp="gnu"), intel=_becomes("omp")),
    ),
    Foreign(
        "--multi-task-manager",
        IPEXRUN,
        1,
        _one_of(auto=_ALREADY_SO, numactl=_ALREADY_SO, taskset=_WITHOUT_NUMACTL, none=_WITHOUT_NUMACTL),
    ),
    Foreign(
        "--strategy",
        IPEXRUN,
        1,
        _one_of(scatter=_ALREADY_SO, close=_cannot("instances spread over the nodes; narrow with --numa-nodes")),
    ),
    Foreign("--benchmark", IPEXRUN, 0, _cannot("allocators are tuned already, and with a bound on memory")),
    Foreign("--auto-ipex", IPEXRUN, 0, _sets(ipex="on")),
    Foreign("--dtype", IPEXRUN, 1, _one_of(float32=_ALREADY_SO, bfloat16=_sets(bf16="on"))),
    Foreign("--disable-ipex-graph-mode", IPEXRUN, 0, _ALREADY_SO),
    Foreign("--auto-ipex-verbose", IPEXRUN, 0, _cannot("the model is not profiled; try --watch")),
    Foreign("--ccl-worker-count", IPEXRUN, 1, _NO_CCL),
    Foreign("--logical-cores-for-ccl --logical-core-for-ccl", IPEXRUN, 0, _NO_CCL),
    Foreign("--extra-mpi-params --more-mpi-params", IPEXRUN, 1, _cannot("ranks are started without MPI")),
)
FLAGS = {flag: row for row in TABLE for flag in row.flags.split()}
# Flags that torchrun and cpulaunch share.
_SHARED = {
    OPTIONS[name].flag: Foreign(OPTIONS[name].flag, TORCHRUN, 1, _becomes(name))
    for name in (*NODE_SETTINGS, "role", "max_restarts", "log_dir")
}
_RULES = {**FLAGS, **_SHARED}
_UNREAD_VARIABLES = {
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "lines start with the rank, or with nothing under --no-tag",
    "TORCHELASTIC_ENABLE_FILE_TIMER": "no watchdog timers are served",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "no health check is served",
}
# As in run_cpu and ipexrun, a mode wins over these.
_SET_BY_A_MODE = (
    "--ninstances",
    "--ncores-per-instance",
    "--ncore-per-instance",
    "--use-logical-core",
    "--use-logical-cores",
)


def arity(flag: str) -> Optional[int]:
    """How many values follow the flag; None if none of the three tools has it."""
    name, attached = _spelled_out(flag, None)
    if name not in FLAGS:
        return None
    return 0 if attached else FLAGS[name].arity


def _spelled_out(flag: str, value: str | None) -> tuple[str, str]:
    """`--log_path` is `--log-path`, and `-t3` is `-t 3`."""
    if flag[:2] in FLAGS and flag[2:3].isdigit():
        return flag[:2], flag[2:]
    return flag.replace("_", "-"), value or ""


def translate(
    foreign: list[tuple[str, Optional[str]]], given: dict[str, Any], environ: Mapping[str, str] = {}
) -> tuple[dict[str, Any], list[Note]]:
    """`given` with the settings that foreign flags and variables stand for, and a note for each without effect."""
    # As with argparse, the last of a repeated flag counts.
    typed = dict(_spelled_out(flag, value) for flag, value in foreign)
    inherited = {flag: value for flag, value in _flags_in(environ).items() if flag not in typed}
    mode, preset = _mode(typed), from_variables(environ)
    values, notes = dict(given), []
    sources = {name: OPTIONS[name].flag for name in given if name in OPTIONS}
    for flag, value in {**typed, **inherited}.items():
        source = flag if flag in typed else _variable(flag)
        overruled = mode and flag in _SET_BY_A_MODE
        effect = Effect(unmet=f"{mode} decides that") if overruled else _effect(flag, value, source)
        for name, text in effect.texts.items():
            if flag in inherited and (name in values or name in preset):
                continue
            parsed = OPTIONS[name].read(text, source)
            if values.setdefault(name, parsed) != parsed:
                raise UserError(f"{flag} and {sources[name]} ask for different things; keep one of them")
            sources[name] = source
        if effect.unmet and not (effect.unmet == _TEE_UNMET and values.get("log_dir")):
            notes.append(_no_effect(source, effect.unmet))
    flags = {*typed, *inherited}
    if "--standalone" in flags:
        _keep_to_one_node(values, sources)
    if not {"ddp", "instances"} & {*values, *preset}:
        values.update(_implied_ranks(flags, values))
    if Settings(**{**preset, **values}).starts_ranks:
        values = {**_defaults_for_ranks({**preset, **values}, environ, notes), **values}
    return values, notes


def _variable(flag: str) -> str:
    return "PET_" + flag[2:].replace("-", "_").upper()


def is_on(environ: Mapping[str, str], variable: str) -> bool:
    text = environ.get(variable, "").strip()
    return bool(text) and (int(text) != 0 if text.isdecimal() else OPTIONS["quiet"].read(text, variable))


def _flags_in(environ: Mapping[str, str]) -> dict[str, str]:
    """torchrun reads each of its flags from a variable too: --nnodes from PET_NNODES. Kubeflow sets them."""
    rows = {flag: row for flag, row in _RULES.items() if row.tool == TORCHRUN and flag.startswith("--")}
    values = {flag: environ.get(_variable(flag), "").strip() for flag in rows}
    return {
        flag: value for flag, value in values.items() if value and (rows[flag].arity or is_on(environ, _variable(flag)))
    }


def variables_for(
    foreign: list[tuple[str, Optional[str]]], given: dict[str, Any], words: Sequence[str], environ: Mapping[str, str]
) -> tuple[dict[str, str], list[Note]]:
    """The part of the environment that `translate` is to read for this command line."""
    ours = {name: value for name, value in environ.items() if name.startswith("CPULAUNCH_")}
    typed = Settings(**{**from_variables(ours), **translate(foreign, given, ours)[0]})
    if "LOCAL_RANK" in environ or typed.starts_instances:  # a launcher above has read them, or there is no world
        return ours, []
    theirs = [_variable(flag) for flag in _flags_in(environ)]
    if typed.starts_ranks or not theirs:
        return dict(environ), []
    is_module = is_on(environ, "PET_MODULE") or words[:1] == ("-m",)
    name = next((word for word in words if word != "-m"), ".py")
    # Any other program may be a launcher, and a script with RANK runs as it does under plain python.
    is_script = not re.search(r"^torch\.distributed\.|launch", name) if is_module else name.endswith(".py")
    if (is_script or is_on(environ, "PET_NO_PYTHON")) and "RANK" not in environ:
        return dict(environ), [Note("torchrun-variables", f"starting ranks, because of {', '.join(theirs)}", True)]
    return ours, [Note("torchrun-variables", "PET_* variables are left to the program; --ddp starts their ranks", True)]


def _defaults_for_ranks(chosen: Mapping[str, Any], environ: Mapping[str, str], notes: list[Note]) -> dict[str, Any]:
    """From variables that stand for no flag of torchrun."""
    sources = {"python": "PYTHON_EXEC", "grace": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"}
    nodes = chosen.get("nnodes")
    if "KUBERNETES_SERVICE_HOST" in environ and "RANK" in environ and "MASTER_ADDR" in environ and not nodes:
        # Older PyTorchJobs, and Volcano, count pods in the variables of ranks.
        sources.update(nnodes="WORLD_SIZE", node_rank="RANK", master_addr="MASTER_ADDR", master_port="MASTER_PORT")
    elif _POD_INDEX in environ and not chosen.get("rdzv_endpoint") and not chosen.get("hostfile"):
        if not nodes:
            text = "this pod of an indexed Job trains alone; for one world, set PET_NNODES and PET_MASTER_ADDR"
            notes.append(Note("pod-alone", text, warning=True))
        elif nodes[0] > 1:
            if not chosen.get("master_addr"):
                raise UserError("the pods cannot find each other; set PET_MASTER_ADDR to JOB-0.SUBDOMAIN")
            sources.update(node_rank=_POD_INDEX)
    notes += [_no_effect(name, why) for name, why in _UNREAD_VARIABLES.items() if environ.get(name, "0") != "0"]
    return {
        name: OPTIONS[name].read(environ[variable], variable)
        for name, variable in sources.items()
        if name not in chosen and environ.get(variable, "").strip()
    }


def _no_effect(source: str, why: str) -> Note:
    return Note("flag-not-honoured", f"{source} has no effect: {why}", warning=True)


def _mode(typed: Mapping[str, str]) -> str | None:
    modes = [flag for flag in ("--latency-mode", "--throughput-mode") if flag in typed]
    if len(modes) > 1:
        raise UserError("--latency-mode and --throughput-mode exclude each other; keep one of them")
    return modes[0] if modes else None


def _effect(flag: str, value: str, source: str) -> Effect:
    try:
        return _RULES[flag].rule(value)
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None


def _keep_to_one_node(values: dict[str, Any], sources: Mapping[str, str]) -> None:
    if values.get("nnodes", (1, 1))[0] > 1 and sources["nnodes"].startswith("--"):
        raise UserError(f"--standalone is one node, and {sources['nnodes']} asks for more; keep one of them")
    for name in NODE_SETTINGS:
        values.pop(name, None)
    values["nnodes"] = (1, 1)


def _implied_ranks(flags: set[str], values: Mapping[str, Any]) -> dict[str, Any]:
    """What flags mean where no number of processes is given."""
    if "--distributed" in flags:
        return {"ddp": "numa"}
    if "--multi-instance" in flags and "cores_per_rank" not in values:
        return {"instances": "numa"}
    # torchrun's default is one rank, and its scripts expect that rank's variables.
    return {"ddp": 1} if any(_RULES[flag].tool == TORCHRUN for flag in flags) else {}
