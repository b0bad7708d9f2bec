"""These tests run beside the real verl, in the environment that .ci/test-verl builds."""

import os
import tempfile
from pathlib import Path

import pytest

# Before Ray loads. It stays on loopback, and reports nothing.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
os.environ |= {"OMP_NUM_THREADS": "1", "TQ_NUM_THREADS": "1"}
# On two busy cores it needs patience, and no idle workers.
SLOW = {"enable_worker_prestart": False, "prestart_worker_first_driver": False, "enable_metrics_collection": False}
SLOW |= {"worker_register_timeout_seconds": 600, "agent_register_timeout_ms": 600_000}
SLOW |= {"memory_monitor_refresh_ms": 0, "worker_niceness": 0}


@pytest.fixture(scope="session")
def cluster():
    import ray

    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Even with its statistics off, Ray asks the clouds' metadata servers where it runs, unless this file says.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("HOME", home)
        local = {"address": "local", "_node_ip_address": "127.0.0.1", "_temp_dir": home, "include_dashboard": False}
        size = {"num_cpus": 8, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 200 << 20}
        for tries_left in (2, 1, 0):  # It gives its processes a fixed time to start, which a cold disk can exceed.
            try:
                ray.init(**local, **size, _system_config=SLOW)
                break
            except Exception:
                if not tries_left:
                    raise
        yield
        ray.shutdown()
