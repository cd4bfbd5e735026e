import pytest

from mgekit.data.input_generation import propose_dims


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ({"N": 1}, {"N": 3}),
        ({"H": 6, "W": 6}, {"H": 12, "W": 18}),
        ({"N": 5, "H": 224, "W": 224}, {"N": 10, "H": 256, "W": 288}),
        ({"H": 256}, {"H": 320}),
    ],
)
def test_first_proposal_is_distinct_and_keeps_divisibility(dims, expected):
    assert propose_dims(dims)[0] == expected


def test_second_proposal_keeps_equal_dimensions_equal():
    assert propose_dims({"H": 6, "W": 6})[1] == {"H": 12, "W": 12}
