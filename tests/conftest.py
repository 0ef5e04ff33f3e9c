import gc

import pytest
from hypothesis import HealthCheck, settings

from . import cuda_emulation
from .policies import REPRESENTATIVES, name_of
from .ways import CUDA_WAYS, FUSED, VIEW_WAYS, WAYS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=500)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=WAYS, ids=str)
def way(request):
    """Each library, through each interface and back end."""
    return request.param


@pytest.fixture(scope="session", params=VIEW_WAYS, ids=str)
def view_way(request):
    """Each way that steps in place on arrays with NumPy's kind of views."""
    return request.param


@pytest.fixture(scope="session", params=CUDA_WAYS, ids=str)
def cuda_way(request):
    """The CUDA back end, emulated or on a GPU."""
    return request.param


def pytest_collection_modifyitems(config, items):
    """Every rule crossed with every way would take half an hour, and repeat the same engine code.

    So unless a test is on a GPU, a rule that is not a representative
    takes only the fused NumPy way.
    """

    def is_kept(item):
        params = getattr(item, "callspec", None) and item.callspec.params
        if not params or not {"way", "make"} <= params.keys() or params["way"] == FUSED:
            return True
        if item.get_closest_marker("gpu"):
            return True
        return name_of(params["make"]) in REPRESENTATIVES

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the collected tests


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulated") and (reason := cuda_emulation.obstacle()):
        cuda_emulation.skip(reason)
