"""Untidy records, made at random, against the laws in tests/support/record_laws.py."""

import pytest
from hypothesis import given, settings

from tests.support.record_laws import LAWS
from tests.support.record_strategies import random_records, randoms

# A hint is drawn for the whole data set, so a part of that may lack its field.
pytestmark = pytest.mark.filterwarnings("ignore:The hint for .* had no effect")
each_law = pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)


@each_law
@settings(max_examples=4)
@given(random=randoms)
def test_a_few_records(law, tmp_path_factory, random):
    law(tmp_path_factory.mktemp("law"), random, random_records(random))


@pytest.mark.slow
@each_law
@settings(max_examples=80)
@given(random=randoms)
def test_many_records(law, tmp_path_factory, random):
    law(tmp_path_factory.mktemp("law"), random, random_records(random))
