import os

from tallyboost.cli.local_cluster import open_local_client


def test_nccl_is_restricted_to_loopback_in_workers_only(device_type, monkeypatch):
    inherited = {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_NET": "IB", "NCCL_COMM_ID": "127.0.0.1:1"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)  # Dask sets it in this process
    original = dict(os.environ)
    with open_local_client(workers=1, gpus=int(device_type == "cuda")) as client:
        assert inherited.items() <= os.environ.items()
        for restart in (False, True):
            if restart:
                client.restart()
            variables = client.submit(lambda: dict(os.environ), pure=False).result()
            assert variables["NCCL_SOCKET_IFNAME"] == "=lo" and variables["NCCL_NET"] == "Socket"
            assert variables["NCCL_IB_DISABLE"] == "1" and variables["NCCL_RAS_ENABLE"] == "0"
            assert "NCCL_COMM_ID" not in variables
    assert dict(os.environ) == original
