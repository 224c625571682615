"""The three changes that we make to a network namespace. Images and hosts may lack `ip`."""

import os
import socket
import struct
from ipaddress import IPv4Address, IPv4Network

_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE = 16, 20, 24
_REQUEST_WITH_REPLY, _CREATE_OR_REPLACE = 0x5, 0x500
_MAIN_TABLE, _STATIC, _UNICAST, _UNREACHABLE, _ON_LINK = 254, 4, 1, 7, 4


class Netlink:
    """Acts on the namespace that the thread was in when it made this."""

    def __init__(self, connection: socket.socket, device: str) -> None:
        self._socket, self._device = connection, socket.if_nametoindex(device)

    def bring_up(self, mtu: int) -> None:
        up = 1
        link = struct.pack("BxHiII", 0, 0, self._device, up, up)
        self._request(_NEW_LINK, 0, link, {4: struct.pack("I", mtu)})

    def add_address(self, address: IPv4Address) -> None:
        header = struct.pack("BBBBI", socket.AF_INET, 32, 0, 0, self._device)
        self._request(_NEW_ADDRESS, _CREATE_OR_REPLACE, header, {2: address.packed})

    def add_route(self, network: IPv4Network, gateway: IPv4Address | None) -> None:
        """Without a gateway, the network is unreachable."""
        kind, flags = (_UNICAST, _ON_LINK) if gateway else (_UNREACHABLE, 0)
        fields = socket.AF_INET, network.prefixlen, 0, 0, _MAIN_TABLE, _STATIC, 0, kind, flags
        attributes = {1: network.network_address.packed}
        if gateway:
            attributes |= {4: struct.pack("I", self._device), 5: gateway.packed}
        self._request(_NEW_ROUTE, _CREATE_OR_REPLACE, struct.pack("8BI", *fields), attributes)

    def _request(self, kind: int, flags: int, body: bytes, attributes: dict[int, bytes]) -> None:
        """Each attribute must be four bytes long. The keys are those of <linux/rtnetlink.h>."""
        body += b"".join(struct.pack("HH", 8, key) + value for key, value in attributes.items())
        header = struct.pack("IHHII", 16 + len(body), kind, flags | _REQUEST_WITH_REPLY, 0, 0)
        self._socket.send(header + body)
        if code := -struct.unpack_from("i", self._socket.recv(4096), 16)[0]:
            raise OSError(code, f"setting up the network: {os.strerror(code)}")
