"""The engine runs on the made-up host, so the network's cases need no more than a run on Docker."""

import pytest
from network_cases import (  # noqa: F401
    test_a_sandbox_and_its_verifier_see_nothing_of_the_host,
    test_a_side_service_follows_the_mode_unless_it_names_a_network,
    test_allow_hosts_opens_only_what_it_lists,
    test_each_phase_has_its_own_mode,
    test_public_servers_are_reached_by_name,
    test_the_host_and_private_ranges_are_closed,
    test_the_hosts_loopback_is_closed,
    test_the_task_decides_unless_overridden,
)

pytestmark = pytest.mark.only_on("docker")
