from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tallyboost import TallyboostError
from tallyboost.optim import Optimizer, ParameterServer

UNIT_RATE_SGD = {"name": "sgd", "learning_rate": 1}


def make_server(xp=np, bias="adagrad"):
    server = ParameterServer()
    server.add("slopes", xp.ones(3, "float32"), "adam")
    server.add("bias/0", xp.zeros(()), bias)
    return server


def test_each_parameter_has_separate_optimizer(device):
    xp, server = device.xp, make_server(device.xp)
    slopes, bias = Optimizer(xp.ones(3, "float32"), "adam"), Optimizer(xp.zeros(()), "adagrad")
    server.push({"slopes": xp.arange(3.0), "bias/0": xp.ones(())})
    server.push({"slopes": xp.ones(3)})
    slopes.step(xp.arange(3.0))
    slopes.step(xp.ones(3))
    bias.step(xp.ones(()))
    assert (server.pull()["slopes"] == slopes.weights).all()
    assert server.pull("bias/0") == {"bias/0": bias.weights}
    assert server.steps() == {"slopes": 2, "bias/0": 1}


def test_no_array_is_shared_with_the_caller(device):
    server, initial = ParameterServer(), device.xp.zeros(2)
    server.add("w", initial, UNIT_RATE_SGD)
    initial += 5
    server.pull()["w"] += 7
    before = server.pull()["w"]
    server.push({"w": device.xp.ones(2)})
    assert (initial == 5).all() and (before == 0).all() and (server.pull()["w"] == -1).all()


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("push", [{"slopes": np.ones(3), "bias/0": np.array(np.nan)}], "'bias/0'.*NaN"),
        ("push", [{"slopes": np.ones(3), "bias": np.ones(())}], "Did you mean 'bias/0'"),
        ("push", [{"slopes": [1, 2, 3]}], "'slopes'.*not list"),
        ("push", [np.ones(3)], "dict of gradients"),
        ("pull", ["slope"], "Did you mean 'slopes'"),
        ("pull", [["slopes"]], "no parameter"),
        ("add", ["slopes", np.zeros(3), "sgd"], "already"),
        ("add", [0, np.zeros(3), "sgd"], "must be a string"),
        ("add", ["counts", np.arange(3), "sgd"], "float32 or float64"),
    ],
)
def test_rejected_call_has_no_effect(tmp_path, method, arguments, message):
    server = make_server()
    server.checkpoint(tmp_path / "before")
    with pytest.raises(TallyboostError, match=message):
        getattr(server, method)(*arguments)
    server.checkpoint(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_mismatched_checkpoint_restores_no_parameter(tmp_path):
    source, other = make_server(), make_server(bias="sgd")
    source.push({"slopes": np.ones(3)})
    source.checkpoint(tmp_path / "state")
    with pytest.raises(TallyboostError, match=r"'bias/0'.*name='adagrad'"):
        other.restore(tmp_path / "state")
    assert other.steps()["slopes"] == 0 and (other.pull()["slopes"] == 1).all()
    with pytest.raises(TallyboostError, match=r"parameters \['slopes', 'bias/0'\], not \[\]"):
        ParameterServer().restore(tmp_path / "state")


def test_concurrent_pushes_are_atomic(tmp_path):
    ones = np.ones(50_000)  # large enough for NumPy to release the GIL

    def make_counter_server():
        server = ParameterServer()
        server.add("a", 0 * ones, UNIT_RATE_SGD)
        server.add("b", 0 * ones, UNIT_RATE_SGD)
        return server

    def push_and_restore(index):
        for _ in range(25):
            server.push({"a": -ones, "b": -ones})
            pulled = server.pull()
            assert (pulled["a"] == pulled["b"][0]).all() and (pulled["b"] == pulled["a"][0]).all()
        server.checkpoint(tmp_path / "state")
        copy = make_counter_server()
        copy.restore(tmp_path / "state")
        assert all((weights == copy.steps()["a"]).all() for weights in copy.pull().values())

    server = make_counter_server()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(push_and_restore, range(8)))
    assert server.steps() == {"a": 200, "b": 200} and (server.pull()["a"] == 200).all()


def test_actor_serves_every_worker_and_resumes_on_another(clusters, tmp_path):
    def push_five(server):
        for _ in range(5):
            server.push({"w": np.arange(4.0)}).result()

    def start_server(worker):
        server = client.submit(ParameterServer, actor=True, workers=[worker], pure=False).result()
        server.add("w", np.ones(4), "adam").result()
        return server

    client, reference = clusters(2), Optimizer(np.ones(4), "adam")
    workers = list(client.nthreads())
    with client.as_current():
        first = start_server(workers[0])
        client.gather([client.submit(push_five, first, workers=[w], pure=False) for w in workers])
        with pytest.raises(TallyboostError, match="shape"):
            first.push({"w": np.ones(5)}).result()
        first.checkpoint(tmp_path / "state").result()

        second = start_server(workers[1])
        second.restore(tmp_path / "state").result()
        push_five(second)
        assert second.steps().result() == {"w": 15}
        pulled = second.pull().result()
    for _ in range(15):
        reference.step(np.arange(4.0))
    assert pulled["w"].tobytes() == reference.weights.tobytes()
