"""The public names of the `roadseg` package."""

import roadseg


def test_dir_lists_the_lazily_imported_functions():
    assert set(roadseg.__all__) <= set(dir(roadseg))
