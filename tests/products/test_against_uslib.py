import pytest

from products import uslib

# The greatest difference in the present value of outgo that docs/reconciliation.md reports, rounded up.
AS_SHIPPED = {
    "Term_US_S": 1e-11,
    "UL_US_S": 0.014,
    "ULSG_US_S": 0.002,
    "VA_US_S": 0.025,
    "MYGA_US_S": 0.003,
    "SPIA_US_S": 0.001,
}


@pytest.mark.parametrize("model", uslib.MODELS)
def test_the_listed_conventions_are_the_whole_difference_in_every_month(model):
    points, shipped, conventions = uslib.MODELS[model]
    adapted = shipped
    for convention in conventions:
        adapted = convention(adapted)
    for point in points():
        assert uslib.worst_gap(point, uslib.ours(point, adapted)) < 1e-10
        outgo = uslib.value_of_outgo(uslib.ours(point, shipped))
        assert outgo == pytest.approx(uslib.value_of_outgo(point.expected), rel=AS_SHIPPED[model])
