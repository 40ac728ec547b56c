"""Does seeded random things to the folders it is given, and prints all that it sees."""

import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ("a", "b", "old", "old/a", "old/deep", "old/deep/a", "new", "new/a", "new/deep", "link", "dirlink/a")


def write(path, mode):
    with open(path, mode) as file:
        return file.write(f"[{mode}]"), file.name


def in_folder(path):
    home = os.getcwd()
    os.chdir(path)
    try:
        Path("made").write_text("inside")
        return os.path.relpath(os.getcwd(), home), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(home)


def everything():
    return sorted(
        (path, os.readlink(path) if os.path.islink(path) else os.path.isdir(path) or Path(path).read_text())
        for folder, folders, files in os.walk(".")
        for path in (os.path.join(folder, name) for name in folders + files)
    )


OPERATIONS = {
    "write": lambda a, b: write(a, "w"),
    "append": lambda a, b: write(a, "a"),
    "update": lambda a, b: write(a, "r+"),
    "create": lambda a, b: write(a, "x"),
    "truncate": lambda a, b: os.truncate(a, 2),
    "unlink": lambda a, b: Path(a).unlink(),
    "mkdir": lambda a, b: Path(a).mkdir(),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "replace": lambda a, b: os.replace(a, b),
    "move": lambda a, b: shutil.move(a, b),
    "copy": lambda a, b: shutil.copy2(a, b),
    "symlink": lambda a, b: os.symlink(os.path.basename(a), b),
    "kind": lambda a, b: (os.path.isfile(a), os.path.isdir(a), os.path.islink(a), os.access(a, os.R_OK)),
    "glob": lambda a, b: sorted(map(str, Path(a).glob("*"))),
    "chdir": lambda a, b: in_folder(a),
}

root = sys.argv[1]
for seed in sorted(os.listdir(root)):
    os.chdir(os.path.join(root, seed))
    chance = random.Random(seed)
    for _ in range(25):
        name, first, second = chance.choice(list(OPERATIONS)), chance.choice(NAMES), chance.choice(NAMES)
        try:
            seen = OPERATIONS[name](first, second)
        except OSError:
            seen = "fails"
        print(seed, name, first, second, seen, everything())
