import os
import re

# Before JAX starts. On an accelerator, the device tests run on what JAX finds.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
)
# Each worker has one core, and idle BLAS threads would spin on the other's.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import jax
import pytest
from servers import s3, s3_port, web  # noqa: F401

jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the run time.
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--all-installed", action="store_true", help="fail a test that lacks a package"
    )


def _failed_if_not_installed(report, config):
    is_missing = report.skipped and re.search(
        "could not import|needs SeaweedFS", str(report.longrepr)
    )
    if is_missing and config.getoption("--all-installed"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_not_installed((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_not_installed((yield), item.config)
