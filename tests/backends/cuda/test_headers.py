"""A kernel that includes the user's own headers."""

import os
import re
from pathlib import Path

import pytest
from optional_packages import oracle

import opkit as ok
from opkit.backends.cuda import nvrtc, sources
from opkit.backends.cuda.simulator import compiler

SOURCE = '#include "sub/outer.cuh"\n__global__ void k(int* y, int at) { put(y, at); }'


def edit(file, text):
    """With the same size and time."""
    before = file.stat()
    file.write_text(text, encoding="utf-8")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


@pytest.fixture
def inner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    outer = '#include "inner.cuh"\n__device__ void put(int* y, int at) {\n  y[at] = VALUE;\n}\n'
    Path("sub/outer.cuh").write_text(outer, encoding="utf-8")
    Path("sub/inner.cuh").write_text("#define VALUE 1\n", encoding="utf-8")
    return tmp_path / "sub/inner.cuh"


def test_an_edit_reaches_the_next_launch(inner, cuda_device):
    kernel, y = ok.cuda.Kernel(SOURCE, "k"), ok.tensor([0, 0], "int32", cuda_device)
    kernel.launch(1, 1, y, 0)
    edit(inner, "#define VALUE 2\n")
    kernel.launch(1, 1, y, 1)
    assert y.tolist() == [1, 2]


def test_the_cache_on_disk_keeps_each_version(inner, monkeypatch):
    first = compiler.kernel(SOURCE, "k")[0].binary
    edit(inner, "#define VALUE 2\n")
    assert compiler.kernel(SOURCE, "k")[0].binary != first
    edit(inner, "#define VALUE 1\n")
    monkeypatch.delattr(compiler, "host_ir")
    assert compiler.kernel(SOURCE, "k")[0].binary == first


def test_nvrtc_reads_the_same_files(inner):
    oracle("cuda"), oracle("cuda.pathfinder")
    edit(inner, "#define VALUE 7\n")
    assert re.search(rb"[bu]32\s.*, 7;", nvrtc.compile_kernel(SOURCE, "k", 80, ptx=True).code)


@pytest.mark.parametrize(
    "source",
    [
        "#include <{path}>",
        '# /* */ include \\\n "sub/../sub/outer.cuh"',
        '#define NAME "sub/inner.cuh"\n#include NAME',
        '#if __has_include("sub/inner.cuh")\n#endif',
    ],
)
def test_every_way_to_name_a_header(inner, source):
    source = source.format(path=inner)
    inner.write_text('#pragma once\n#include "../sub/outer.cuh"\n#define VALUE 1', encoding="utf-8")
    before = sources.header_fingerprint(source)
    assert sources.header_fingerprint(source) == before
    edit(inner, inner.read_text(encoding="utf-8").replace("1", "2"))
    assert sources.header_fingerprint(source) != before


def test_a_name_that_a_macro_makes_is_never_taken_from_the_cache(inner):
    source = "#define TEXT(x) #x\n#include TEXT(sub/inner.cuh)"
    assert sources.header_fingerprint(source) != sources.header_fingerprint(source)


def test_faults_and_errors_quote_the_header(inner):
    kernel = ok.cuda.Kernel(SOURCE, "k")
    with pytest.raises(ok.cuda.KernelFault, match=r"(?s)line 3 of outer.cuh.*y\[at\] = VALUE"):
        kernel.launch(1, 1, ok.tensor([0], "int32", "sim"), 1)
    inner.write_text("\nnonsense here;\n", encoding="utf-8")
    with pytest.raises(ok.CompileError, match=r"(?s)line 2 of inner.cuh.*nonsense here"):
        kernel.launch(1, 1, None, 0)
