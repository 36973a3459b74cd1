"""Runs the sample of docs/torchft.md."""

from urllib.parse import urlsplit

import torch
import torchft
from torchft.coordination import LighthouseServer

from tests.release.pages import Page


def test_the_samples_manager_commits_a_step():
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=1)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    arguments = {
        "pg": torchft.ProcessGroupGloo(),
        "state_dict": dict,
        "load_state_dict": print,
        "min_replica_size": 1,
        "lighthouse_addr": f"http://127.0.0.1:{urlsplit(lighthouse.address()).port}",
        "hostname": "127.0.0.1",
        "store_addr": "127.0.0.1",
        "store_port": store.port,
        "rank": 0,
        "world_size": 1,
    }
    with Page("torchft", your_arguments=arguments) as page:
        manager = page.run_next()["manager"]
    try:
        manager.start_quorum()
        manager.wait_quorum()
        assert manager.should_commit()
    finally:
        manager.shutdown()
        lighthouse.shutdown()
