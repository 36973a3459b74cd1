"""The PCIe layouts of hosts with GPUs and NICs, which can be written out as a sysfs tree.

A layout gives each GPU and NIC its NUMA node and its path, from the root complex down. None was
captured from a host. The DGX has the NIC names, NIC addresses and pairing of NVIDIA's user guide,
and the bridges between them are made up.
"""

from pathlib import Path


def _path(*buses):
    return "/".join([f"pci0000:{buses[0][:2]}", *(f"0000:{it}" for it in buses)])


def _on_a_switch(root, port, device):
    """A root port, then a switch's upstream port and one of its downstream ports."""
    return _path(f"{root:02x}:01.0", f"{root + 1:02x}:00.0", f"{root + 2:02x}:0{port}.0", device)


def _dgx_h100():
    """Each GPU shares a switch with one NIC, and each socket also has a dual-port storage card."""
    gpus = ["1b", "43", "52", "61", "9d", "c3", "d1", "df"]
    nics = {0: 0x18, 3: 0x40, 4: 0x4F, 5: 0x5E, 6: 0x9A, 9: 0xC0, 10: 0xCE, 11: 0xDC}
    layout = {}
    for index, (gpu, (nic, bus)) in enumerate(zip(gpus, nics.items(), strict=True)):
        layout[f"gpu{index}"] = index // 4, _on_a_switch(bus - 3, 2, f"{gpu}:00.0")
        layout[f"mlx5_{nic}"] = index // 4, _on_a_switch(bus - 3, 0, f"{bus:02x}:00.0")
    for node, (root, card, ports) in enumerate([("26", "29", (1, 2)), ("a7", "aa", (7, 8))]):
        for function, nic in enumerate(ports):
            layout[f"mlx5_{nic}"] = node, _path(f"{root}:01.0", f"{card}:00.{function}")
    return layout


DGX_H100 = _dgx_h100()

# Each socket has a GPU and a dual-port card, in slots of their own, without a switch.
DUAL_PORT = {
    "gpu0": (0, _path("16:02.0", "17:00.0")),
    "mlx5_0": (0, _path("30:02.0", "31:00.0")),
    "mlx5_1": (0, _path("30:02.0", "31:00.1")),
    "gpu1": (1, _path("c9:02.0", "ca:00.0")),
    "mlx5_2": (1, _path("e2:02.0", "e3:00.0")),
    "mlx5_3": (1, _path("e2:02.0", "e3:00.1")),
}

# Two GPUs share each switch with a card whose bonded ports are one device, at its first function.
BOND = {
    "gpu0": (0, _on_a_switch(0x10, 0, "13:00.0")),
    "gpu1": (0, _on_a_switch(0x10, 1, "14:00.0")),
    "mlx5_bond_0": (0, _on_a_switch(0x10, 2, "15:00.0")),
    "gpu2": (1, _on_a_switch(0x80, 0, "83:00.0")),
    "gpu3": (1, _on_a_switch(0x80, 1, "84:00.0")),
    "mlx5_bond_1": (1, _on_a_switch(0x80, 2, "85:00.0")),
}

# A virtual machine that hides the real tree.
FLAT = {
    name: (-1, _path(f"00:0{slot}.0")) for slot, name in enumerate(["gpu0", "mlx5_0", "mlx5_1"])
}

# The stand-in driver's first two GPUs, each beside the NICs of one of the lab's cables.
LAB = {
    "gpu0": (0, _on_a_switch(0x10, 0, "f0:00.0")),
    "rxe0": (0, _on_a_switch(0x10, 1, "14:00.0")),
    "rxe1": (0, _on_a_switch(0x10, 2, "15:00.0")),
    "gpu1": (1, _on_a_switch(0x80, 0, "f1:00.0")),
    "rxe2": (1, _on_a_switch(0x80, 1, "84:00.0")),
    "rxe3": (1, _on_a_switch(0x80, 2, "85:00.0")),
}


def bus_id(layout, gpu):
    return Path(layout[f"gpu{gpu}"][1]).name


def write(layout, sysfs):
    for name, (node, path) in layout.items():
        folder = sysfs / "devices" / path
        folder.mkdir(parents=True)
        (folder / "numa_node").write_text(f"{node}\n")
        is_gpu = name.startswith("gpu")
        place = "bus/pci/drivers/nvidia/{}" if is_gpu else f"class/infiniband/{name}/device"
        link = sysfs / place.format(folder.name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)
    return sysfs
