import pytest
import torch

from compilepath._compat import cpp_builds

PREFIX = "\n#include <torch/csrc/inductor/cpp_prefix.h>\n"


def scaling(factor, helper=""):
    body = f'TORCH_CHECK(count >= 0, "negative"); while (count--) out[count] = {factor} * in[count];'
    return PREFIX + helper + f'extern "C"  void  kernel(const float* in, float* out, int64_t count) {{ {body} }}'


@pytest.mark.parametrize("threads", [1, 2])
def test_kernels_share_a_library_for_each_thread_and_keep_their_own_code(threads, monkeypatch):
    libraries, start = [], cpp_builds._start_build
    monkeypatch.setattr(cpp_builds, "_start_build", lambda kernels: libraries.append(len(kernels)) or start(kernels))
    sources = {str(factor): scaling(factor) for factor in (30, 2, 100, 4)}
    sources |= {str(factor): scaling("own()", f"static int own() {{ return {factor}; }}\n") for factor in (5, 6)}
    with torch._inductor.config.patch(compile_threads=threads):
        builder = cpp_builds.JoinedCompile()
        scope = {name: builder.cpp_pybinding(["const float*", "float*", "int64_t"], s) for name, s in sources.items()}
        builder.wait(scope)
    assert libraries == [4 // threads] * threads
    for factor, kernel in scope.items():
        kernel(torch.arange(3.0), out := torch.zeros(3), 3)
        assert out.tolist() == [0, int(factor), 2 * int(factor)]
        with pytest.raises(RuntimeError, match="negative"):
            kernel(out, out, -1)
