"""declearn, tuned: a heartbeat of 0.01 s, and no compression, evaluation or checkpoints."""

import numpy as np
from declearn.dataset import Dataset, DataSpecs
from declearn.main import FederatedClient, FederatedServer
from declearn.model.api import Model
from declearn.model.sklearn import NumpyVector
from declearn.utils import DevicePolicy

from benchmarks.peers.measuring import HOST, TENSORS, measure


class AddOne(Model):
    """Its SGD step at rate 1 adds 1.0 to every weight, with no spare copy."""

    typekey = "add-one"
    device_policy = DevicePolicy(gpu=False, idx=None)
    required_data_info = frozenset()
    compute_batch_predictions = loss_function = None  # evaluation is off

    def __init__(self, size):
        super().__init__(None)
        self.size = size
        self.weights = NumpyVector({str(i): np.zeros(size, np.float32) for i in range(TENSORS)})

    def initialize(self, data_info):
        pass

    def update_device_policy(self, policy=None):
        pass

    def get_config(self, allow_bin=False):
        return {"typekey": self.typekey, "size": self.size}

    @classmethod
    def from_config(cls, config, allow_bin=False):
        return cls(config["size"])

    def get_weights(self, trainable=False):
        return self.weights

    def set_weights(self, weights, trainable=False):
        self.weights = weights

    def compute_batch_gradients(self, batch, max_norm=None):
        # One value a tensor, broadcast when applied, so that the optimizer has no work to do.
        return NumpyVector({name: np.full(1, -1, np.float32) for name in self.weights.coefs})

    def apply_updates(self, updates):
        self.weights = self.weights + updates  # not in place: the site still needs the old ones


class OneBatch(Dataset, register=False):
    def get_data_specs(self):
        return DataSpecs(n_samples=1, features_shape=(1,))

    def generate_batches(self, *args, **kwargs):
        yield np.zeros((1, 1)), None, None


def serve(port, sites, stopwatch):
    model = AddOne(stopwatch.parameters // TENSORS)

    class TimedServer(FederatedServer):
        async def initialization(self, config):
            stopwatch.listening()
            await super().initialization(config)

        async def training_round(self, *args, **kwargs):
            await super().training_round(*args, **kwargs)
            stopwatch.round_ended(lambda: list(model.weights.coefs.values()))

    network = {"protocol": "websockets", "host": HOST, "port": port, "heartbeat": 0.01}
    optimizers = {"aggregator": "averaging", "client_opt": 1.0, "server_opt": 1.0}
    TimedServer(model, network, optimizers).run(
        {
            "rounds": stopwatch.rounds + 1,
            "register": {"min_clients": sites},
            "training": {"batch_size": 1, "n_steps": 1},
            "evaluate": {"frequency": stopwatch.rounds + 2},  # never reached
        }
    )


def take_part(port, index):
    network = {"protocol": "websockets", "server_uri": f"ws://{HOST}:{port}", "name": f"s{index}"}
    FederatedClient(network, OneBatch(), verbose=False).run()


if __name__ == "__main__":
    measure(serve, take_part)
