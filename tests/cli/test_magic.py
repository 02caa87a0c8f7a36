"""`%%cuda`."""

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import opkit as ok


@pytest.fixture
def cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr(InteractiveShell, "init_sys_modules", lambda self: None)  # keeps __main__
    monkeypatch.setattr(InteractiveShell, "init_history", lambda self: None)
    monkeypatch.setattr("atexit.register", lambda function, *arguments: function)
    shell = InteractiveShell()
    shell.run_line_magic("load_ext", "opkit")
    return lambda source, line="": shell.run_cell_magic("cuda", line, source) or shell.user_ns


def test_a_cell_with_a_main_is_run(cell, capsys):
    source = """__global__ void put(int* p) { p[threadIdx.x] = N; printf("in\\n"); }
    int main(int, char** words) {
      int* p;
      cudaMallocManaged(&p, 4);
      put<<<1, atoi(words[1])>>>(p);
      cudaDeviceSynchronize();
      return printf("%d\\n", *p), 2;
    }"""
    cell(source, "-D N=7 -- 1")
    out, err = capsys.readouterr()
    assert (out.split(), err) == (["in", "7"], "The program ended with status 2.\n")
    with pytest.raises(ok.cuda.KernelFault, match=r"put: out-of-bounds at cell\.cu:2: "):
        cell(source, "-D N=7 -- 2")


def test_without_a_main_its_kernels_become_names(cell):
    names = cell("""template <class T, int N> __global__ void fill(T* x) { *x = N; }
    __global__ void most(int* x) { *x = uint(ushort(-1)) + INT8_MAX + std::lround(M_PI_4); }
    // int main() {}""")
    x = ok.tensor([0], "int32", "sim")
    names["most"].launch(1, 1, x)
    assert x.item() == 65535 + 127 + 1
    assert names["fill"]["int", 4].name == "fill<int, 4>"


def test_a_cells_kernels_share_its_variables(cell):
    names = cell("""__device__ int kept = 1;
    __global__ void put(int value) { kept += value; }
    __global__ void get(int* x) { *x = kept; }""")
    names["put"].launch(1, 1, 6)
    names["get"].launch(1, 1, x := ok.tensor([0], "int32", "sim"))
    assert x.item() == 7


@pytest.mark.parametrize(
    ("source", "line"), [("int x;", ""), ("int main() {}", "--fast"), ("int x;", "-DN")]
)
def test_bad_usage(cell, source, line):
    with pytest.raises(UsageError):
        cell(source, line)
