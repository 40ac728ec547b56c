from . import model


def install(use: list[str]) -> None:
    if use := [name for name in use if name != "channels_last"]:
        model.install(use)
