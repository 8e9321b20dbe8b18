"""Where a job listens. The host's names and interfaces are mocks, and no socket is opened."""

import errno
import os
import socket
from unittest import mock

from absl.testing import absltest, parameterized

from jaxdist.cluster.host import network

ONE_LINK = {"127.0.0.1": "lo", "::1": "lo", "10.0.0.1": "eth0", "fe80::1%eth0": "eth0"}
TWO_LINKS = ONE_LINK | {"10.1.0.1": "ib0"}
NAMES = {"debian": "127.0.1.1", "node0": "10.0.0.1", "nat": "192.0.2.9", "localhost": "127.0.0.1"}


class AddressTest(parameterized.TestCase):
    def host_with(self, interfaces, **environment):
        def resolve(host):
            if host.startswith("pod-0"):
                raise OSError("unknown")
            return NAMES.get(host, host)

        def bind_error(ip, port):
            owned = ip in {*interfaces, "0.0.0.0"}
            return None if owned else OSError(errno.EADDRNOTAVAIL, "Not available")

        self.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        self.enter_context(mock.patch.object(socket, "gethostname", lambda: "pod-0"))
        self.enter_context(
            mock.patch.multiple(
                network, resolve=resolve, _bind_error=bind_error, _interfaces=lambda: interfaces
            )
        )

    @parameterized.parameters(
        ("localhost", TWO_LINKS, None, "127.0.0.1", "localhost"),
        ("node0", TWO_LINKS, "ib0", "10.0.0.1", "node0"),
        ("debian", ONE_LINK, None, "10.0.0.1", "10.0.0.1"),
        ("debian", TWO_LINKS, "ib0", "10.1.0.1", "10.1.0.1"),
        ("debian", {"127.0.0.1": "lo"}, None, "127.0.0.1", "127.0.0.1"),
        ("pod-0.job", ONE_LINK, None, "10.0.0.1", "10.0.0.1"),
        ("nat", ONE_LINK, None, "10.0.0.1", "nat"),
    )
    def test_coordinator_listens_on_one_address(self, host, links, interface, listening, dialled):
        self.host_with(links)
        self.assertEqual(network.listening_address(f"{host}:9", interface), f"{listening}:9")
        self.assertEqual(network.dialled_address(f"{host}:9", interface), f"{dialled}:9")

    @parameterized.parameters("debian:9", "nat:9")
    def test_every_interface_only_on_request(self, coordinator):
        self.host_with(TWO_LINKS)
        with self.assertRaisesRegex(OSError, "10.0.0.1 on eth0, 10.1.0.1 on ib0.*=0.0.0.0:9"):
            network.listening_address(coordinator)
        os.environ["JAX_COORDINATOR_BIND_ADDRESS"] = "0.0.0.0:9"
        self.assertEqual(network.listening_address(coordinator), "0.0.0.0:9")
        self.assertIn(network.dialled_address(coordinator), ["127.0.0.1:9", "nat:9"])

    @parameterized.parameters(
        ([("127.0.0.1", "127.0.1.1"), ("10.0.0.2", "10.0.0.1")], ["10.0.0.1"] * 2 + ["10.0.0.2"]),
        ([("10.0.0.1", "10.0.0.1")] * 2, ["127.0.0.1"] * 3),  # One host, dialled by its name.
    )
    def test_gloo_takes_the_narrowest_address_that_all_peers_reach(self, routes, expected):
        found = [network.reachable_address(rank, [None, *routes]) for rank in range(3)]
        self.assertEqual(found, expected)

    def test_nccl_follows_the_job_unless_the_user_has_chosen(self):
        self.host_with(TWO_LINKS)
        for choice, expected in (
            ({"address": "127.0.0.1"}, "=lo"),
            ({"address": "10.0.0.1"}, "=eth0"),
            ({"interface": "ib0"}, "=ib0"),
        ):
            network.confine_nccl(**choice)
            self.assertEqual(os.environ["NCCL_SOCKET_IFNAME"], expected)
        os.environ["NCCL_SOCKET_IFNAME"] = "^docker"
        network.confine_nccl(address="127.0.0.1")
        self.assertEqual(os.environ["NCCL_SOCKET_IFNAME"], "^docker")

    def test_an_interface_in_nccls_files_stays_unless_another_is_named(self):
        own = self.create_tempfile(content="NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0,ib1\n")
        self.host_with(ONE_LINK, NCCL_CONF_FILE=own.full_path)
        network.confine_nccl(address="127.0.0.1")
        del os.environ["NCCL_CONF_FILE"]
        with mock.patch.object(network, "_SYSTEM_NCCL_FILE", own.full_path):
            network.confine_nccl(address="10.0.0.1")
            self.assertNotIn("NCCL_SOCKET_IFNAME", os.environ)
            network.confine_nccl(interface="eth0")
        self.assertEqual(os.environ["NCCL_SOCKET_IFNAME"], "=eth0")

    def test_web_proxy_is_kept_away_from_the_coordinator(self):
        self.host_with(ONE_LINK, https_proxy="proxy", no_proxy="a")
        network.bypass_proxy("node0:1")
        self.assertEqual(dict(os.environ)["no_grpc_proxy"], "a,node0")


if __name__ == "__main__":
    absltest.main()
