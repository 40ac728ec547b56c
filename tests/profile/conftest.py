from tests.trials.conftest import project  # noqa: F401
