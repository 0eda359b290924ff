"""Servers, and homes behind a NAT, each in network namespaces of its own."""

import os
import shutil
import subprocess
import sys

_SEALED = "PULSE_LAB_IS_SEALED"
_ROUTER_RULES = """
table ip router {
    chain translate { type nat hook postrouting priority srcnat; oifname "wan" masquerade PORTS; }
    chain unasked { type filter hook input priority filter; iifname "wan" drop; }
    chain passing { type filter hook forward priority filter; iifname "wan" ct state != { established, related } drop; }
}
"""


def seal():
    """Runs this program again in namespaces with no link to the machine's. When it ends, they and all in them go."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.environ.get(_SEALED):
        shell("mount -t tmpfs none /run")
        return
    if missing := [tool for tool in ("unshare", "ip", "nft") if not shutil.which(tool)]:
        sys.exit(f"The lab needs Linux with {', '.join(missing)}. On Debian: apt install util-linux iproute2 nftables")
    unshare = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"]).returncode:
        sys.exit("The lab needs user namespaces, which this system does not allow you. Run it as root.")
    with subprocess.Popen([*unshare, *sys.orig_argv], env=os.environ | {_SEALED: "1"}) as inside:
        try:
            sys.exit(inside.wait())
        finally:
            inside.kill()


def shell(script, **options):
    return subprocess.run(["sh", "-ec", script], check=True, text=True, **options)


class Server:
    def __init__(self, name, wires, address):
        self.name = self.edge = name
        self.link = wires.attach(name, address)
        shell(f"""
            ip netns add {name}
            ip link set {name} netns {name}
            ip -n {name} link set {name} name wan up
            ip -n {name} link set lo up
        """)
        self.move_to(address)

    @property
    def inside(self):
        """Goes before a command that is to run there."""
        return ["ip", "netns", "exec", self.name]

    def move_to(self, address):
        self.link.address = address
        shell(f"""
            ip -n {self.edge} -4 address flush dev wan
            ip -n {self.edge} address add {address}/32 dev wan
            ip -n {self.edge} route replace default dev wan
        """)


class Home(Server):
    """Its router drops all that it did not ask for. Unless it `keeps_ports`, no hole can be punched through it."""

    def __init__(self, name, wires, address, *, keeps_ports=False):
        super().__init__(f"{name}-nat", wires, address)
        self.name, router = name, self.edge
        shell(f"""
            ip netns add {name}
            ip -n {router} link add lan type veth peer name lan netns {name}
            ip -n {router} address add 192.168.1.1/24 dev lan
            ip -n {router} link set lan up
            ip -n {name} address add 192.168.1.2/24 dev lan
            ip -n {name} link set lan up
            ip -n {name} link set lo up
            ip -n {name} route add default via 192.168.1.1
            ip netns exec {router} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
        """)
        shell(f"ip netns exec {router} nft -f -", input=_ROUTER_RULES.replace("PORTS", "" if keeps_ports else "random"))
