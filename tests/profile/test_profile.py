import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpulaunch.errors import UserError
from cpulaunch.model import Target
from cpulaunch.profile.file import NEW_FILE, parse_entries, save_entry, with_entry
from cpulaunch.profile.lookup import find_profile, machine_kind
from tests.machines import machine, situation

XEON = situation(machine()._replace(model="Xeon  6130"))
EPYC = situation(machine(sockets=1)._replace(model="EPYC 7763"))


def found(text=None, *args, where=XEON, script="train.py", choice=None, notes=None):
    if text is not None:
        with open("cpulaunch.toml", "wb") as file:
            file.write(text if isinstance(text, bytes) else text.encode())
    open(script, "a").close()
    result = find_profile(
        Target("script", script, args), where.machine, where.grant, choice, [] if notes is None else notes
    )
    return result and result[0]


def test_the_kind_of_machine_is_the_size_of_the_share_and_not_its_place():
    def kind(cpus, **grant):
        where = situation(XEON.machine, cpus, **grant)
        return machine_kind(where.machine, where.grant)

    assert kind("0-1") == kind("4-5") == "Xeon 6130, 1 socket, 2 cores, 2 CPUs"
    assert kind(None, cpu_quota=2.5) == "Xeon 6130, 2 sockets, 8 cores, 16 CPUs, quota 2.5"


def test_one_file_serves_a_mixed_cluster(project):
    for where, threads in (XEON, 8), (EPYC, 3):
        save_entry(
            "cpulaunch.toml",
            "train.py",
            (),
            machine_kind(where.machine, where.grant),
            {"threads": threads},
            "",
        )
    assert (found(), found(where=EPYC), found(where=situation())) == ({"threads": 8}, {"threads": 3}, None)
    assert found(script="other.py") is None
    assert found(choice="None") is None


def test_the_most_specific_entry_wins(project):
    text = """
        [[profile]]
        script = "./train.py"
        machine = "xeon*"
        threads = 1
        [[profile]]
        threads = 2
    """
    assert (found(text), found(where=EPYC), found(script="b.py")) == (
        {"threads": 1},
        {"threads": 2},
        {"threads": 2},
    )


@pytest.mark.parametrize(
    ("args", "threads"),
    [
        ("mlp", 3),
        ("resnet --epochs 90", 1),
        ("resnet --batch 512", 2),
        ("--model=mlp", 3),
        ("vit", None),
        ("", None),
    ],
)
def test_arguments_choose_the_workload(project, args, threads):
    entries = {"resnet --epochs 1": 1, "resnet --batch 512": 2, "--model mlp": 3}
    text = "".join(f"[[profile]]\nargs = {words.split()}\nthreads = {count}\n" for words, count in entries.items())
    assert found(text, *args.split()) == (threads and {"threads": threads})


def test_a_profile_beside_the_script_works_from_elsewhere(project, monkeypatch):
    found('[[profile]]\nscript = "train.py"\nsmt = true')
    monkeypatch.chdir(project.parent)
    assert found(script="my project/train.py") == {"smt": True}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_users_type_them(project, encoding):
    text = '\r\n[[ profile ]]\r\n  Loader-Cores = "2" \r\n\r\nallocator = "GLIBC"\r\n'
    text += 'cpus = [0, "2-3"]\r\nddp = true\r\n'
    text += "[profile.env]\r\nA = 1\r\nB = true"
    env = (("A", "1"), ("B", "true"))
    assert found(text.encode(encoding)) == {
        "loader_cores": 2,
        "allocator": "glibc",
        "cpus": (0, 2, 3),
        "ddp": "socket",
        "env": env,
    }


def test_no_break_spaces_are_spaces_except_in_strings(project):
    text = '[[profile]] # it\'s\n\u00a0threads\u00a0=\u202f1\nenv = {\u00a0A = "a\\"\u00a0b" }'
    assert found(text.encode()) == {"threads": 1, "env": (("A", 'a"\u00a0b'),)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[[profile]]\nthreads = 2\n[[profile]]\n# thraeds = 1\nthraeds = 2",
            ":5: unknown key 'thraeds'; did you mean 'threads'",
        ),
        ("[[profile]]\nthreads = 2\n[[profile]]\nthreads = 0", ":4: threads: '0' is not allowed"),
        ("[[profile]]\nscirpt = 'a'", ":2: unknown key 'scirpt'; did you mean 'script'"),
        ("version = 1\n[[profiles]]", ":2: unknown key 'profiles'; did you mean 'profile'"),
        ("\n[profile]\nthreads = 2", ":2: an entry starts with [[profile]]"),
        ("\nthreads = 2", ":2: 'threads' is outside an entry"),
        ("[[profile]]\nomp = gnu\n", ":2: Invalid value"),
        ("version = 2", ":1: version '2' is not 1"),
        ("#" * (2 << 20), "is over 1024 KiB"),
        ("\na" + ".a" * 100_000 + " = 1", ":2: over 8 dotted parts"),
        ("x = {y = '''\n''', " + "'a' . " * 100_000 + "a = 1}", ":2: over 8 dotted parts"),
        ("[a" + '."a"' * 100_000 + "]", ":1: over 8 dotted parts"),
        ('[[profile]]\nnote = """\n' + "a." * 20 + '""" # ' + "b." * 20 + "\nx = 1", ":4: unknown key 'x'"),
    ],
    ids=range(13),
)
def test_a_mistake_names_its_line(project, text, message):
    with pytest.raises(UserError) as error:
        found(text)
    assert message in str(error.value)


@pytest.mark.parametrize("line", ["env = {LD_PRELOAD = 'x.so'}", "python = './x'", "allocator = 'jemalloc'"])
@pytest.mark.parametrize("how", ["owner", "mode"])
def test_only_the_users_own_file_may_load_code(project, monkeypatch, capfd, line, how):
    assert found(f"[[profile]]\n{line}")
    if how == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        os.chmod("cpulaunch.toml", 0o666)
    assert found() is None
    assert "not using the profile" in capfd.readouterr().err
    with pytest.raises(UserError, match=r"another user|chmod go-w"):
        found(choice="cpulaunch.toml")
    assert found("[[profile]]\nthreads = 2") == {"threads": 2}
    assert found("not toml") is None


def test_sockets_that_this_job_lacks_do_not_stop_it(project):
    half = situation(machine(sockets=4, threads=1), "8-15")
    assert found("[[profile]]\nsockets = 0", where=half) is None


def test_saving_keeps_comments_and_other_entries(project):
    found(
        '# mine\n[[profile]]\nscript = "a.py"\nmachine = "m"\nThreads = 2 # why\nsmt = true\n'
        "\n# other\n[[profile]]\nspin = 0\n"
    )
    save_entry("cpulaunch.toml", "a.py", (), "m", {"threads": 4, "omp": "gnu"}, "faster")
    text = (project / "cpulaunch.toml").read_text()
    assert all(kept in text for kept in ("# mine", "Threads = 4 # why", "# other"))
    assert [entry.settings for entry in parse_entries(text, "")] == [
        {"threads": 4, "omp": "gnu"},
        {"spin": 0},
    ]
    assert sorted(os.listdir()) == ["cpulaunch.toml", "train.py"]


words = st.text(st.characters(blacklist_categories=["Cs"], blacklist_characters="\0"), max_size=12)


@given(words, st.lists(words, max_size=3), words)
def test_any_text_survives_saving(script, args, value):
    settings = {"sockets": (1, 0), "fused_optimizer": True, "env": (("A", value),)}
    text = with_entry(NEW_FILE, "", script, tuple(args), "m", settings, value)
    (entry,) = parse_entries(with_entry(text, "", script, tuple(args), "m", settings, "again"), "")
    assert (entry.script, entry.args, entry.settings) == (script, tuple(args), settings)


keys = st.sampled_from(["threads", "env", "args", "script", "cpus", "ddp", "version", "profile", "env.A", "x"])
values = st.sampled_from(["1", "-1.5", "true", "''", "[]", "[[1]]", "{}", "{a={}}", "2020-01-01", "'a=b'", "[", "nan"])


@given(st.lists(st.one_of(st.just("[[profile]]"), st.builds("{} = {}".format, keys, values)), max_size=4))
def test_any_file_is_read_or_refused_with_a_line(lines):
    try:
        assert len(parse_entries("\n".join(lines), "f")) == lines.count("[[profile]]")
    except UserError as error:
        assert 1 <= int(str(error).split(":")[1]) <= len(lines)


@pytest.mark.parametrize(
    "written",
    ["{0}/src/t.py", "{0}/s*/*.py", "~/src/t.py", "$HOME/src/t.py", "src\\t.py", " ./src//t.py ", "link/t.py"],
)
def test_every_spelling_of_a_scripts_path_matches(project, monkeypatch, written):
    monkeypatch.setenv("HOME", str(project))
    os.mkdir("src")
    os.symlink("src", "link")
    os.symlink("src/t.py", "short.py")
    notes, text = [], f"[[profile]]\nscript = '{written.format(project)}'\nthreads = 3"
    for script in ("src/t.py", f"{project}/link/t.py", "short.py"):
        assert found(text, script=script, notes=notes) == {"threads": 3}
    assert notes == []


@pytest.mark.parametrize(
    "line",
    ["script = 'Train.py'", "script = 'train.py --lr 1'", "script = ''", "script = 'a.b'", "machine = 'Xeon'"],
)
def test_an_entry_that_can_never_match_is_named(project, line):
    notes = []
    assert found(f"[[profile]]\nsmt = true\n[[profile]]\n{line}\nthreads = 3", notes=notes) == {"smt": True}
    assert [(note.text.partition(": this")[0], note.warning) for note in notes] == [("cpulaunch.toml:3", True)]


def test_entries_for_other_launches_warn_only_where_the_file_was_asked_for(project):
    lines = ("script = '-m  a.b'", "script = 'sh'", "machine = 'EPYC, 1 socket, 2 cores, 2 CPUs, quota 1.5'")
    for choice in (None, "cpulaunch.toml"):
        notes = []
        assert found("".join(f"[[profile]]\n{line}\n" for line in lines), choice=choice, notes=notes) is None
        assert [(note.code, note.warning) for note in notes] == [("profile-unused", bool(choice))]


def test_a_profile_of_format_1_opens_whole(project):
    with open(os.path.join(os.path.dirname(__file__), "profile-format-1.toml")) as file:
        text = file.read()
    assert found(text, "resnet", "--epochs", "90") == {
        "threads": 4,
        "sockets": (0,),
        "allocator": "glibc",
        "spin": "forever",
        "ddp": "socket",
        "workers": "auto",
        "channels_last": True,
        "fused_optimizer": False,
        "env": (("A", "x y"),),
    }
    assert parse_entries(text, "")[1][:4] == (
        "-m package.train",
        (),
        "EPYC 7763, 1 socket, 4 cores, 8 CPUs",
        {"fast": True},
    )
