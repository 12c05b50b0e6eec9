"""Finds what the interpreter hides by running programs one after another: races between them, and stray accesses."""

from collections import defaultdict

import numpy
import torch
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from compilepath.embedding.launch.triton import launch


def sanitize(monkeypatch, tables):
    """From here on, a launch may touch only its arguments, `tables` and gradients, and no program another's writes."""
    spans, pointed_to, reads, writes = [], [], defaultdict(list), defaultdict(list)

    def noting(access, touched, mask_at):
        def noted(*args):
            addresses = args[0].data[numpy.broadcast_to(args[mask_at].data, args[0].data.shape).astype(bool)]
            inside = numpy.zeros(addresses.shape, bool)
            for begin, end in spans:
                inside |= (addresses >= begin) & (addresses < end)
            assert inside.all(), "a kernel reached outside its tensors"
            touched[interpreter_builder.grid_idx].append(addresses)
            return access(*args)

        return noted

    def run(kernel, grid, arguments, *rest, **named):
        if kernel.fn.__name__ == "list_entries":
            given = dict(zip(kernel.arg_names, arguments))
            pointed_to.extend([given["grad"], given["bag_sums"]])
        tensors = [each for each in (*arguments, *tables, *pointed_to) if isinstance(each, torch.Tensor)]
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        reads.clear(), writes.clear()
        run_kernel(kernel, grid, arguments, *rest, **named)
        writers = defaultdict(set)
        for program, addresses in writes.items():
            for address in numpy.concatenate(addresses).tolist():
                writers[address].add(program)
        # Any of a check's bad values may be the one reported.
        assert kernel.fn.__name__ == "check" or all(len(each) == 1 for each in writers.values()), "two programs wrote"
        for program, addresses in reads.items():
            for address in writers.keys() & set(numpy.concatenate(addresses).tolist()):
                assert writers[address] == {program}, "a program read what another wrote"

    def hint(handle, name, values):
        if name == "tt.divisibility":
            assert not (handle.data % int(values[0])).any(), "a kernel claimed an alignment that is not there"

    monkeypatch.setattr(TensorHandle, "set_attr", hint)
    run_kernel, builder = launch.run_kernel, interpreter_builder
    monkeypatch.setattr(builder, "create_masked_load", noting(builder.create_masked_load, reads, 1))
    monkeypatch.setattr(builder, "create_masked_store", noting(builder.create_masked_store, writes, 2))
    monkeypatch.setattr(launch, "run_kernel", run)
