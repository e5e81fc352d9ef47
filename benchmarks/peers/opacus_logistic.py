"""Logistic regression with Opacus's DP-SGD and its default, non-cryptographic noise."""

import time
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine


def train_with_opacus(
    design: np.ndarray,
    labels: np.ndarray,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    epsilon: float,
    delta: float,
) -> tuple[np.ndarray, float, float]:
    """Return the weights, the CPU seconds of noise calibration, and the CPU seconds of the training steps."""
    warnings.filterwarnings("ignore", module="opacus|torch|benchmarks")
    dataset = torch.utils.data.TensorDataset(torch.tensor(design).float(), torch.tensor(labels).float())
    model = torch.nn.Linear(design.shape[1], 1)
    setup_start = time.process_time()
    torch.nn.init.zeros_(model.weight)
    private_model, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), learning_rate),
        data_loader=torch.utils.data.DataLoader(dataset, batch_size),
        target_epsilon=epsilon,
        target_delta=delta,
        epochs=epochs,
        max_grad_norm=1,
    )
    training_start = time.process_time()
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(
                private_model(inputs)[:, 0], targets
            ).backward()
            optimizer.step()
    return (
        model.weight.detach().numpy()[0],
        training_start - setup_start,
        time.process_time() - training_start,
    )
