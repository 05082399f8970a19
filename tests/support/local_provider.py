"""The autoscaler's node provider in tests: each node is a Ray process tree on loopback."""

import os
import sys
import time
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from brainmgf.execution.cluster import disable_metadata_probe


class LocalProvider(FakeMultiNodeProvider):
    """The first launch fails, and a second node starts only when a file is in STARTED_NODES."""

    def __init__(self, *arguments):
        disable_metadata_probe()
        sys.modules["aiohttp_cors"] = None  # as in `start_local_cluster`
        super().__init__(*arguments)
        self.has_failed = False

    def _create_node_with_resources_and_labels(self, *arguments):
        if not self.has_failed:
            self.has_failed = True
            raise RuntimeError("no spot capacity")
        # Count live nodes, not launches: the replacement of a failed first node must not wait.
        started_nodes = Path(os.environ["STARTED_NODES"])
        while len(self.non_terminated_nodes({})) > 1 and not any(started_nodes.iterdir()):
            time.sleep(0.2)
        super()._create_node_with_resources_and_labels(*arguments)
