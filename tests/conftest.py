import gc
import os

import gin
import hypothesis
import pytest

from tests.stand_ins import bucket, network

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
if network.is_isolated():
    os.environ.update(bucket.IMPATIENT)

import trainer.cluster.strategy
from tests import samples
from tests.jobs import LOCKSTEP, Job
from tests.stand_ins import tpu
from trainer.cli.main import main

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The CPU can be split only before TensorFlow's first op.
if network.is_isolated():
    tpu.split_cpu()
else:
    trainer.cluster.strategy.split_cpu(3)  # `check` wants a host beside two GPUs.
    trainer.cluster.strategy.connect(trainer.cluster.strategy.Hardware(cpu_replicas=2))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["LOCKSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """TensorFlow never frees most graphs, and each full collection would walk through them all."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def lockstep(capsys):
    """Runs a command in this process, checks its status, and returns what it printed."""

    def run(*arguments, status=0, **flags):
        capsys.readouterr()
        found = main(samples.command_line(*arguments, **flags))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    yield run
    gin.clear_config()  # Or later tests would get this command's bindings.


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return samples.write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def arrays(tmp_path_factory):
    return samples.save_arrays(tmp_path_factory.mktemp("arrays"), samples.planted(600))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    samples.orders(300).to_csv(path := tmp_path_factory.mktemp("table") / "orders.csv", index=False)
    return path


@pytest.fixture(scope="session")
def voc(tmp_path_factory):
    return samples.write_voc(tmp_path_factory.mktemp("voc"))


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    return samples.write_marked(tmp_path_factory.mktemp("marked"))


@pytest.fixture
def start(tmp_path):
    """Starts a command as a process of its own, which the test's end kills."""
    jobs = []

    def begin(*arguments, program=LOCKSTEP, environment=None, **flags):
        line = [*program, *samples.command_line(*arguments, **flags)]
        jobs.append(Job(tmp_path / f"job{len(jobs)}.log", line, environment or {}))
        return jobs[-1]

    yield begin
    for job in jobs:
        job.process.kill()
        job.process.wait()


@pytest.fixture
def shared_data():
    if not samples.SHARED.is_dir():
        pytest.skip("needs real data in ../shared/data")
    return samples.SHARED
