import pytest
from hypothesis import HealthCheck, settings

from .ways import VIEW_WAYS, WAYS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=WAYS, ids=str)
def way(request):
    """Each library, through each interface and back end."""
    return request.param


@pytest.fixture(scope="session", params=VIEW_WAYS, ids=str)
def view_way(request):
    """Each way that steps in place on arrays with NumPy's kind of views."""
    return request.param
