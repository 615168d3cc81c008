"""TF_CONFIG as people write it."""

import json
import os

import pytest

from trainer import UserError
from trainer.cluster import joining, roles

A, B, C = "a:1", "b:1", "c:1"


@pytest.fixture
def config(monkeypatch):
    def set_config(task_type, index=0, **cluster):
        task = {"type": task_type, "index": index}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))

    return set_config


@pytest.mark.parametrize("chief", ["chief", "master"])
def test_the_chief_comes_first_and_no_evaluator_is_waited_for(config, chief):
    config(chief, "0", worker=[B], evaluator=[C], ps=[], **{chief: [A]})
    workers = roles.workers_from_tf_config()
    assert workers.role == "chief 0"
    assert list(workers.address_by_role.items()) == [("chief 0", A), ("worker 0", B)]


@pytest.mark.parametrize("listed", [{}, {"evaluator": [C]}])
def test_an_evaluator_works_alone_whether_or_not_it_is_listed(config, listed):
    config("evaluator", worker=[A, B], **listed)
    assert roles.is_evaluator() and roles.workers_from_tf_config() is None


@pytest.mark.parametrize("text", ["", "{}", '{"cluster": {}}', '{"environment": "cloud"}'])
def test_a_config_without_a_cluster_means_one_process(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert roles.workers_from_tf_config() is None and not roles.is_evaluator()


@pytest.mark.parametrize(
    ("task", "cluster", "message"),
    [
        *[
            ((each,), {"ps": [C], "worker": [A]}, "no parameter servers")
            for each in ("ps", "worker")
        ],
        (("evaluator",), {"ps": [C], "worker": [A]}, "no parameter servers"),
        (("chief",), {"chief": [A], "master": [B]}, "2 chiefs"),
        (("worker", 2), {"worker": [A, B]}, "no address for worker 2"),
        (("worker",), {"worker": ["a", "b"]}, "'a' is not HOST:PORT"),
        (("worker", "$(JOB_COMPLETION_INDEX)"), {"worker": [A, B]}, "JOB_COMPLETION_INDEX"),
    ],
)
def test_a_config_that_cannot_work_is_refused(config, task, cluster, message):
    config(*task, **cluster)
    with pytest.raises(UserError, match=message):
        roles.workers_from_tf_config()


def test_workers_are_reached_without_the_proxy_and_so_are_the_hosts_that_were(monkeypatch):
    monkeypatch.setattr(os, "environ", {"https_proxy": "http://127.0.0.1:9", "no_proxy": "store"})
    joining.bypass_proxy(["127.0.0.1:1", "127.0.0.1:2", "[::1]:3"])
    assert os.environ["no_grpc_proxy"] == "store,127.0.0.1,::1"  # noqa: SIM112
