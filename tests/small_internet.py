"""Runs a command on a made-up host, in network namespaces that have no way out.

    python small_internet.py COMMAND...

Servers answer "hello" on TCP and UDP port 80: on the host, and on PUBLIC, PRIVATE, LINK_LOCAL and
NEIGHBOUR beyond it. The host's name server, on its loopback, gives PUBLIC for every name.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading

from tmax_gym.host import linux

HOST, NEIGHBOUR = "192.0.2.2", "192.0.2.1"
PUBLIC, PRIVATE, LINK_LOCAL = "198.51.100.7", "10.9.9.9", "169.254.7.7"


def ip(commands):
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def serve_udp(address, port, answer):
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind((address, port))

    def loop():
        while True:
            question, peer = server.recvfrom(512)
            server.sendto(answer(question), peer)

    in_background(loop)


def serve_hello(address):
    server = socket.create_server((address, 80))

    def loop():
        while True:
            with server.accept()[0] as client:
                client.sendall(b"hello")

    in_background(loop)
    serve_udp(address, 80, lambda _: b"hello")


def name_answer(query):
    question = query[12 : query.index(b"\0", 12) + 5]
    wants_ipv4 = question[-3] == 1
    header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, wants_ipv4, 0, 0, 0, 0])
    record = bytes.fromhex("c00c 0001 0001 00000000 0004") + socket.inet_aton(PUBLIC)
    return header + question + record * wants_ipv4


def main():
    linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWNS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)

    def world():
        linux.unshare(linux.CLONE_NEWNET)
        ip(f"link add far type veth peer name near netns {os.getpid()}\nlink set far up")
        for address in (f"{NEIGHBOUR}/24", PUBLIC, PRIVATE, LINK_LOCAL):
            ip(f"address add {address} dev far")
            serve_hello(address.partition("/")[0])

    (thread := threading.Thread(target=world)).start()
    thread.join()
    ip(f"link set lo up\nlink set near up\naddress add {HOST}/24 dev near")
    ip(f"route add default via {NEIGHBOUR}")
    serve_hello(HOST)
    serve_hello("127.0.0.1")
    serve_udp("127.0.0.53", 53, name_answer)
    with tempfile.NamedTemporaryFile("w") as settings:
        print("nameserver 127.0.0.53", file=settings, flush=True)
        os.fchmod(settings.fileno(), 0o644)
        linux.mount(settings.name, "/etc/resolv.conf", flags=linux.MS_BIND)
        sys.exit(subprocess.call(sys.argv[1:]))


if __name__ == "__main__":
    main()
