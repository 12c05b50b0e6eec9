"""Trains one drawn case three times over: compiled, eager, and eager with its rounding disturbed."""

import copy
import random

import torch
from support import backend_compile
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils import _pytree as pytree
from torchrec.optim import RowWiseAdagrad

import compilepath
from differential.changes import BETWEEN_WINDOWS, CHANGES
from differential.models import HIDDEN, Model

SIZES = (0, 1, 2, 3, 5, 9, 9, 12, 12, 17, 40, 64, 300, 5000, 70_000)
# A large epsilon keeps a gradient that is all rounding from becoming a whole step.
OPTIMIZERS = [
    (optim.SGD, {"lr": 0.05}),
    (optim.SGD, {"lr": 0.05}),
    (optim.SGD, {"lr": 0.03, "momentum": 0.9, "dampening": 0.2}),
    (optim.SGD, {"lr": 0.03, "momentum": 0.5, "nesterov": True, "weight_decay": 0.01, "maximize": True}),
    (optim.Adagrad, {"lr": 0.05, "eps": 1e-2, "lr_decay": 0.1}),
    (optim.Adam, {"lr": 0.01, "eps": 1e-2, "amsgrad": True}),
    (optim.Adam, {"lr": 0.01, "eps": 1e-2, "fused": True}),
    (optim.AdamW, {"lr": 0.01, "eps": 1e-2}),
    (optim.RMSprop, {"lr": 0.003, "eps": 1e-2, "momentum": 0.5, "centered": True}),
    (optim.NAdam, {"lr": 0.01, "eps": 1e-2}),
]
BY_ROW = [(optim.SGD, {"lr": 0.1}), (optim.Adagrad, {"lr": 0.1, "eps": 1e-2})]


class Side:
    def __init__(self, seed, compiled):
        choose = random.Random(seed)
        torch.manual_seed(seed)
        self.model, self.hook, self.calls = Model(choose), None, 0
        self.entry = choose.choices(["step", "wrapper", "backend", "pipeline"], [5, 2, 1, 2])[0]
        is_sparse = any(getattr(module, "sparse", False) for module in self.model.modules())
        self.window = choose.choice([1, 1, 1, 2]) if self.entry != "pipeline" else 1
        self.max_norm = choose.choice([None, None, 0.2]) if self.entry != "pipeline" and not is_sparse else None
        self._make_optimizers(choose, is_sparse)
        self.description += f", {self.entry}, window {self.window}, max_norm {self.max_norm}"
        self.train = self._compiled() if compiled else lambda batch: self._loop(self.model, batch)

    def _make_optimizers(self, choose, is_sparse):
        tables = list(self.model.tables.parameters())
        dense = [*self.model.entry.parameters(), *self.model.layers.parameters()]
        self.spare = dense.pop(0) if choose.random() < 0.3 else None
        kind, options = choose.choice(OPTIMIZERS)
        where = choose.choice(["own", "in backward"] + ["shared"] * 2 * (not is_sparse))
        self.optimizers = [kind(dense + tables * (where == "shared"), **options)]
        own = (optim.SparseAdam, {"lr": 0.01, "eps": 1e-2}) if is_sparse else (RowWiseAdagrad, {"lr": 0.1, "eps": 1e-2})
        only_sparse = all(getattr(each.table, "sparse", False) for each in self.model.tables)
        for_tables, table_options = choose.choice(BY_ROW + [own] * (only_sparse or not is_sparse))
        if where == "own":
            self.optimizers.append(for_tables(tables, **table_options))
        elif where == "in backward":
            _apply_optimizer_in_backward(for_tables, tables, table_options)
        self.description = f"{self.model.description}, {kind.__name__} {options}, tables {where} {for_tables.__name__}"

    def _compiled(self):
        if self.entry == "step":
            options = {"max_grad_norm": self.max_norm, "accumulation_steps": self.window}
            return compilepath.compile_step(self.model, self.optimizers, **options)
        if self.entry == "pipeline":
            pipeline = compilepath.CompiledAutogradPipeline(self.model, self.optimizers, "cpu")
            return lambda batch: (None, pipeline.progress(iter([batch])))
        compiled = (compilepath.compile if self.entry == "wrapper" else backend_compile)(self.model)
        return lambda batch: self._loop(compiled, batch)

    def _loop(self, model, batch):
        loss, scores = model(batch)
        (loss / self.window).backward()
        self.calls += 1
        if self.calls % self.window == 0:
            if self.max_norm:
                groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
                nn.utils.clip_grad_norm_([each for group in groups for each in group["params"]], self.max_norm)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return loss.detach(), scores

    def attempt(self, batch, seed):
        """The output, or the error."""
        torch.manual_seed(seed)
        try:
            return self.train(copy.deepcopy(batch))
        except Exception as error:
            return error

    def state(self):
        """By name, the tensors themselves."""
        attached = [each for p in self.model.parameters() for each in getattr(p, "_in_backward_optimizers", ())]
        states = [optimizer.state_dict()["state"] for optimizer in (*self.optimizers, *attached)]
        leaves = pytree.tree_leaves_with_path({"model": dict(self.model.state_dict()), "optimizers": states})
        return {pytree.keystr(path): torch.as_tensor(value) for path, value in leaves if value is not None}

    def take_state(self, state, disturbance=0.0):
        for name, tensor in self.state().items():
            is_weight = name.endswith(("weight']", "bias']"))
            tensor.copy_(state[name] * (1 + disturbance * torch.randn(tensor.shape)) if is_weight else state[name])


def run(seed, steps=9, log=print):
    """Raises `AssertionError` at the first difference. All sides start each step from eager's state."""
    ours, eager, disturbed = sides = [Side(seed, compiled) for compiled in (True, False, False)]
    choose = random.Random(f"steps of {seed}")
    log(f"seed {seed}: {ours.description}")
    for number in range(steps):
        change, samples = choose.choice(CHANGES) if number and choose.random() < 0.5 else None, choose.choice(SIZES)
        if change in BETWEEN_WINDOWS and eager.calls % eager.window:
            change = None
        for side in sides if change else ():
            change(side, random.Random(f"{seed} {number}"))
        torch.manual_seed(number)
        batch, is_bad = eager.model.draw(choose, samples), samples and choose.random() < 0.15
        if is_bad:
            batch["classes"][-1] = choose.choice([HIDDEN, -HIDDEN - 1, 2**40, -(2**63)])
        log(f"  step {number}: {change and change.__name__}, {samples} samples{', a bad class' if is_bad else ''}")

        before = {name: tensor.clone() for name, tensor in eager.state().items()}
        ours.take_state(before)
        disturbed.take_state(before, disturbance=2e-7)
        expected, noisy = (side.attempt(batch, number) for side in (eager, disturbed))
        if isinstance(expected, Exception) and not is_bad:
            log(f"    eager has no answer: {expected!r:.100}")
        output = ours.attempt(batch, number)
        if isinstance(expected, Exception):
            if not isinstance(output, Exception):
                assert not is_bad or not samples > 1, f"eager raised {expected!r}, and compiled code did not"
                return
            _assert_untrained(ours.state(), before)
            _align_counters(sides)
            continue
        if isinstance(output, Exception):
            raise AssertionError(f"compiled code raised {output!r}") from output
        for name, *values in zip(("loss", "scores"), output, expected, noisy):
            if values[0] is not None:
                _assert_close(name, *values, before=values[1])
        states = [side.state() for side in sides]
        assert states[0].keys() == states[1].keys(), f"only eager has {states[1].keys() - states[0].keys()}"
        for name in states[1]:
            _assert_close(name, *(state[name] for state in states), before=before.get(name, 0))
        if not all(tensor.isfinite().all() for tensor in states[1].values()):
            return


def _align_counters(sides):
    """Eager has counted a call that raised, where a graph has changed nothing."""
    for ours, *others in zip(*(side.model.modules() for side in sides)):
        for other in others if hasattr(ours, "calls") else ():
            other.calls = ours.calls


def _assert_untrained(state, before):
    for name, tensor in state.items():
        if "running" not in name and "tracked" not in name:  # outside a whole-step graph they advance, as in eager
            assert torch.equal(tensor, before[name]), f"a step that raised has changed {name}"


def _assert_close(name, ours, eager, noisy, before):
    """Within a small share of the step's change, or of what the disturbance did."""

    def largest(tensor):
        return float(tensor.double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0

    tolerance = 3e-3 * largest(eager - before) + 30 * largest(noisy - eager) + 1e-5 * largest(eager) + 2e-6
    torch.testing.assert_close(ours, eager, rtol=0, atol=tolerance, equal_nan=True, msg=lambda text: f"{name}: {text}")
