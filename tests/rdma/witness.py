"""Describes this host's devices through pyverbs, which shares no code with meshrdma.

Debian builds pyverbs only for the system's Python, so `devices` runs this file under that one.
"""

import json
import os
import socket
import subprocess

PACKAGE = "python3-pyverbs"

_PYTHON = "/usr/bin/python3"


def is_installed():
    if not os.path.exists(_PYTHON):
        return False
    return subprocess.run([_PYTHON, "-Ic", "import pyverbs"], capture_output=True).returncode == 0


def devices():
    """Return each device's ports by its name. A port's "gids" lists the entries of its table."""
    done = subprocess.run([_PYTHON, "-I", __file__], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _ask_pyverbs():
    from pyverbs import device, enums

    gid_types = {
        enums.IBV_GID_TYPE_IB: "IB",
        enums.IBV_GID_TYPE_ROCE_V1: "RoCE v1",
        enums.IBV_GID_TYPE_ROCE_V2: "RoCE v2",
    }

    def describe_gid(entry):
        raw = bytes.fromhex(entry.gid_str().replace(":", ""))
        return {
            "gid": socket.inet_ntop(socket.AF_INET6, raw),
            "gid_index": entry.gid_index,
            "gid_type": gid_types[entry.gid_type],
            "netdev": dict(socket.if_nameindex()).get(entry.ndev_ifindex),
        }

    def describe_ports(context):
        count = context.query_device().phys_port_cnt
        ports = [context.query_port(number) for number in range(1, count + 1)]
        table = context.query_gid_table(sum(port.gid_tbl_len for port in ports))
        return [
            {
                "port": number,
                "link_type": "RoCE" if port.link_layer == enums.IBV_LINK_LAYER_ETHERNET else "IB",
                "is_active": port.state == enums.IBV_PORT_ACTIVE,
                "mtu": 128 << port.active_mtu,
                "lid": port.lid,
                "gids": [describe_gid(entry) for entry in table if entry.port_num == number],
            }
            for number, port in enumerate(ports, 1)
        ]

    names = [each.name.decode() for each in device.get_device_list()]
    return {name: describe_ports(device.Context(name=name)) for name in names}


if __name__ == "__main__":
    print(json.dumps(_ask_pyverbs()))
