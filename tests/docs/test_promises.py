"""What a release's manual showed is still there.

To break a promise, give the upgrade step in CHANGELOG.md and take the name out of `promised.json`.
"""

from docs import promises


def test_every_command_route_field_and_name_that_a_release_showed_remains(offered):
    promised = promises.read()

    assert "--host-cache" in promised["affix serve: flags"]
    assert promised.keys() - offered.keys() == set()
    assert {group: lost for group in promised if (lost := promised[group] - offered[group])} == {}
