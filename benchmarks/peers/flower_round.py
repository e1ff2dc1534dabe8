"""Flower's FedAvg over plain gRPC, with the largest message size and no evaluation."""

import os

# Flower reads these on import.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    FLWR_LOG_LEVEL="ERROR",
)

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.peers.measuring import HOST, TENSORS, measure

LARGEST_MESSAGE = 2**31 - 1


class AddOne(NumPyClient):
    def fit(self, parameters, config):
        for tensor in parameters:
            tensor += 1.0
        return parameters, 1, {}


def serve(port, sites, stopwatch):
    class TimedFedAvg(FedAvg):
        # An evaluate_fn would do too, but Flower would decode the whole model for it each round.
        def evaluate(self, server_round, parameters):
            if server_round == 0:
                stopwatch.listening()
            else:
                stopwatch.round_ended(lambda: parameters_to_ndarrays(parameters))

    zeros = [np.zeros(stopwatch.parameters // TENSORS, np.float32)] * TENSORS
    start_server(
        server_address=f"{HOST}:{port}",
        config=ServerConfig(num_rounds=stopwatch.rounds + 1),
        grpc_max_message_length=LARGEST_MESSAGE,
        strategy=TimedFedAvg(
            fraction_evaluate=0.0,
            min_fit_clients=sites,
            min_evaluate_clients=0,
            min_available_clients=sites,
            accept_failures=False,
            initial_parameters=ndarrays_to_parameters(zeros),
        ),
    )


def take_part(port, index):
    start_client(
        server_address=f"{HOST}:{port}",
        client=AddOne().to_client(),
        grpc_max_message_length=LARGEST_MESSAGE,
        insecure=True,
    )


if __name__ == "__main__":
    measure(serve, take_part)
