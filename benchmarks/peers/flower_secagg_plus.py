"""`flower_secagg_plus.py SITES VALUES SHARES THRESHOLD DROPPED`: one round of Flower's SecAgg+, as JSON.

Flower's own workflow and client mod run in this process, and every message passes through protobuf.
"""

import json
import logging
import sys
import time

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays, serde
from flwr.compat.common import recorddict_compat as records
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.supercore.task_identity import TaskIdentity

SERVER_NODE = 1
FIRST_NODE = 2
MASKING_ROUND = 3
# Flower scales by weight / max_weight before it rounds, so its default maximum gives its best accuracy.
WEIGHT = 1000


def create_context(node):
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


class MockGrid:
    """A mock of Flower's Grid. The nodes in `dropped_nodes` stop replying after they have shared their keys."""

    def __init__(self, vectors, dropped_nodes):
        self.vectors = vectors
        self.dropped_nodes = dropped_nodes
        self.contexts = {node: create_context(node) for node in vectors}
        self.uploaded_bytes = dict.fromkeys(vectors, 0)
        self.round_count = 0

    def send_and_receive(self, messages, timeout=None):
        self.round_count += 1
        unresponsive_nodes = self.dropped_nodes if self.round_count >= MASKING_ROUND else ()
        return [
            self.handle_message(message)
            for message in messages
            if message.metadata.dst_node_id not in unresponsive_nodes
        ]

    def handle_message(self, message):
        node = message.metadata.dst_node_id
        received = serde.message_from_proto(serde.message_to_proto(message))
        sent = serde.message_to_proto(secaggplus_mod(received, self.contexts[node], self.build_fit_result))
        self.uploaded_bytes[node] += sent.ByteSize()
        return serde.message_from_proto(sent)

    def build_fit_result(self, message, context):
        result = FitRes(
            Status(Code.OK, ""), ndarrays_to_parameters([self.vectors[context.node_id]]), WEIGHT, {}
        )
        return Message(records.fitres_to_recorddict(result, keep_input=False), reply_to=message)


def create_server_context(nodes, vector_size):
    site_count = len(nodes.vectors)
    context = LegacyContext(
        create_context(SERVER_NODE),
        strategy=FedAvg(min_fit_clients=site_count, min_available_clients=site_count),
    )
    for node in nodes.vectors:
        context.client_manager.register(GridClientProxy(node, nodes, 1))
    model = ndarrays_to_parameters([np.zeros(vector_size, np.float32)])
    context.state[constant.MAIN_PARAMS_RECORD] = records.parameters_to_arrayrecord(model, keep_input=True)
    context.state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    return context


def measure_round(site_count, vector_size, share_count, threshold, dropped_count):
    data = np.random.default_rng(0).standard_normal((site_count, vector_size), np.float32)
    nodes = MockGrid(dict(enumerate(data, FIRST_NODE)), range(FIRST_NODE, FIRST_NODE + dropped_count))
    context = create_server_context(nodes, vector_size)
    start = time.process_time()
    SecAggPlusWorkflow(share_count, threshold)(nodes, context)
    seconds = time.process_time() - start
    model = records.arrayrecord_to_parameters(context.state[constant.MAIN_PARAMS_RECORD], keep_input=True)
    total = parameters_to_ndarrays(model)[0] * (site_count - dropped_count)  # Flower returns the mean
    error = np.abs(total - data[dropped_count:].sum(axis=0, dtype=float)).max()
    return {"seconds": seconds, "uploaded": max(nodes.uploaded_bytes.values()), "error": float(error)}


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.task_id = 1
    TaskIdentity.node_id = SERVER_NODE
    runs = [measure_round(*map(int, sys.argv[1:])) for _ in range(2)]
    print(json.dumps(min(runs, key=lambda run: run["seconds"])))
