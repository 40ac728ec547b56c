SCRIPT = """
    import gc
    log = open("unflushed", "w")
    log.write("kept")
    def makes_a_cycle_of_the_globals(): ...
    seen = {}
    import timm
    seen["after"] = gc.isenabled()
    try:
        import torchvision
    except ZeroDivisionError:
        seen["after an error"] = gc.isenabled()
    gc.disable()
    import transformers
    report("seen", {**seen, "during": timm.COLLECTS, "left off": not gc.isenabled()})
    gc.enable()
"""


def test_the_collector_rests_only_during_an_import(launch, tmp_path):
    sources = {"timm": "import gc, lightning; COLLECTS = gc.isenabled()", "torchvision": "1 / 0"}
    for name in ("timm", "lightning", "torchvision", "transformers"):
        (tmp_path / f"{name}.py").write_text(sources.get(name, ""))
    for flags, during in ([], True), (["--fast"], False):
        run = launch(*flags, "job.py", script=SCRIPT).succeeds()
        assert run.value("seen") == {"after": True, "after an error": True, "during": during, "left off": True}
        assert (tmp_path / "unflushed").read_text() == "kept"
