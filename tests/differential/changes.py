"""What users do to a model or its optimizers between steps. Each is done alike to every side."""

import copy

import torch
from torch import nn


def _group(side, choose):
    return choose.choice([group for optimizer in side.optimizers for group in optimizer.param_groups])


def _dense_group(side):
    return side.optimizers[0].param_groups[0]


def _set_on(side, kind, name, value):
    for module in side.model.modules():
        if isinstance(module, kind) and getattr(module, name, None) is not None:
            setattr(module, name, value)


def rate(side, choose):
    _group(side, choose)["lr"] *= choose.choice([0.0, 0.5, 1.5])


def weight_decay(side, choose):
    _dense_group(side)["weight_decay"] = choose.choice([0, 0.01, 0.1])


def momentum(side, choose):
    group, value = _dense_group(side), choose.choice([0.5, 0.8])
    if "betas" in group:
        group["betas"] = (value, 0.99)
    elif isinstance(side.optimizers[0], torch.optim.SGD):
        group["momentum"] = value


def freeze(side, choose):
    parameter = choose.choice([each for each in side.model.parameters() if each is not side.model.entry.bias])
    parameter.requires_grad_(not parameter.requires_grad)


def mode(side, choose):
    side.model.layers.train(not side.model.layers.training)


def numbers(side, choose):
    _set_on(side, nn.Module, "level", choose.uniform(0.3, 1.2))
    _set_on(side, nn.Dropout, "p", choose.uniform(0.1, 0.5))
    _set_on(side, nn.BatchNorm1d, "momentum", choose.uniform(0.05, 0.5))


def checkpoint(side, choose):
    side.model.load_state_dict(copy.deepcopy(side.model.state_dict()))
    for optimizer in side.optimizers:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def forget_state(side, choose):
    if not isinstance(side.optimizers[0], torch.optim.Adagrad):  # which makes its state only when it is created
        side.optimizers[0].state.clear()


def new_data(side, choose):
    parameter = choose.choice(list(side.model.parameters()))
    parameter.data = parameter.data * 0.9


def swap_in_group(side, choose):
    """A parameter that no optimizer had takes the place of one that had."""
    optimizer, parameters = side.optimizers[0], _dense_group(side)["params"]
    if side.spare is not None and not isinstance(optimizer, torch.optim.Adagrad):
        side.spare.grad = None
        optimizer.state.pop(parameters[0], None)
        parameters[0], side.spare = side.spare, parameters[0]


def add_group(side, choose):
    if side.spare is not None and not isinstance(side.optimizers[0], torch.optim.Adagrad):
        side.spare.grad = None
        side.optimizers[0].add_param_group({"params": [side.spare], "lr": 0.02})
        side.spare = None


def replace_layer(side, choose):
    side.model.layers[0] = nn.Tanh()


def gradient_hook(side, choose):
    if side.hook is None:
        side.hook = side.model.entry.bias.register_hook(lambda grad: grad * 0.5)
    else:
        side.hook = side.hook.remove()


CHANGES = [rate, weight_decay, momentum, freeze, mode, checkpoint, forget_state, new_data, numbers, numbers, numbers]
CHANGES += [swap_in_group, add_group, replace_layer, gradient_hook]
# What a half-full accumulation window would mean after these is the user's loop's affair.
BETWEEN_WINDOWS = (swap_in_group, add_group)
