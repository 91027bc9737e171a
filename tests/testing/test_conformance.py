import pytest

from bridge.testing._built_in import SPECIMENS
from bridge.testing._conformance import CASES, NotInstalled


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", SPECIMENS)
def test_case(name, case):
    if "torch" in (name, case.removeprefix("in ")):
        pytest.importorskip("torch")
    try:
        CASES[case](SPECIMENS[name])
    except NotInstalled as error:
        if "one device" in str(error):
            raise
        pytest.fail(f"The test environment is incomplete: {error}")
