"""The routes, their fields and the metrics of release 03cfd6c are still there."""

import pytest

from tests.released import surface
from tests.released.test_names import RELEASED

pytestmark = pytest.mark.xdist_group("server")


def test_the_released_routes_fields_and_metrics_remain(server):
    now = surface.routes(server.call("/openapi.json")[1], server.metrics())
    gone = {route: set(released) - set(now[route]) for route, released in RELEASED["routes"].items()}
    assert not any(gone.values()), gone
