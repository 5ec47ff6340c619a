"""Spread a data set over processes, or over a Dask cluster.

    python examples/spread.py processes
    python examples/spread.py dask        # pip install "dask[distributed]"

A Session pickles with its model, so workers need opulate but no file. Unpickling plans the model
again, so each worker is sent the session once, and gets one thread.
"""

import argparse
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import opulate

WORKERS = 2

_session: opulate.Session


def outline_length(session: opulate.Session, image: np.ndarray) -> float:
    return float(session.run([image])["edges"].sum())


def _keep(session: opulate.Session) -> None:
    global _session
    _session = session


def _measure(image: np.ndarray) -> float:
    return outline_length(_session, image)


def on_processes(session: opulate.Session, images: Sequence[np.ndarray]) -> list[float]:
    spawn = multiprocessing.get_context("spawn")  # the one way that every platform has
    with ProcessPoolExecutor(WORKERS, spawn, initializer=_keep, initargs=(session,)) as pool:
        return list(pool.map(_measure, images, chunksize=4))


def on_dask(session: opulate.Session, images: Sequence[np.ndarray]) -> list[float]:
    from dask.distributed import Client, LocalCluster

    # For a cluster of machines, give Client the address of its scheduler instead.
    cluster = LocalCluster(
        n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster) as client:
        shared = client.scatter(session, broadcast=True)
        return client.gather([client.submit(outline_length, shared, image) for image in images])


def bars(count: int) -> list[np.ndarray]:
    """Pictures of a white bar that is 8 pixels longer in each."""
    images = np.zeros((count, 1, 64, 192, 1), np.float32)
    for index, image in enumerate(images):
        image[0, 16:48, 16 : 24 + 8 * index] = 255
    return list(images)


if __name__ == "__main__":
    ways = {"processes": on_processes, "dask": on_dask}
    parser = argparse.ArgumentParser(description="Run the edge detector on several workers.")
    parser.add_argument("way", choices=ways)
    spread = ways[parser.parse_args().way]
    model = opulate.load(Path(__file__).with_name("edges.ms"))
    print(*(f"{length:.1f}" for length in spread(opulate.Session(model, threads=1), bars(16))))
