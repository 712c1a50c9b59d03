"""Sets JAX up for the tests and doctests: eight simulated CPU devices, and quick compiles."""

import importlib.metadata
import importlib.util
import os

import pytest

# On a machine with libtpu, anything but the CPU platform would ask the cloud's metadata server.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["DLMJAX_COMPILE_CACHE"] = "off"  # It would be in the user's home.
# Test programs are tiny, so optimizing their machine code would take longer than running it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later versions have dropped this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# Looking for doctests would import these, and they subclass lm-eval's model.
collect_ignore = ["dlmjax/harness.py", "dlmjax/evaluation/tasks/harness_model.py"]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("tpu") and importlib.util.find_spec("libtpu") is None:
        pytest.skip("needs libtpu: run `make test-tpu`")
