"""The course in a real browser: from `opkit lab` to a picture that follows the mouse."""

import base64
import http.client
import sys
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest

from opkit import __version__
from opkit.cli.lab import TOUR

pytestmark = pytest.mark.slow

NOTEBOOK = "window.jupyterapp.shell.currentWidget"
# These are typed into new cells at the end of the tour.
CELLS = {
    "strides": "strides = viz.explore(x)",
    "dispatch": "dispatch = viz.explore(aten.exp, ok.tensor([1.0]))",
    "promotion": "promotion = viz.explore('int32', 'float16')",
    "threads": (
        "source = '__global__ void f(float* y) { y[threadIdx.x] = 1; y[threadIdx.x] += 1; }'\n"
        "threads = viz.explore(ok.cuda.Kernel(source, 'f'), 1, 8, ok.empty(8, device='sim'))"
    ),
    "shapes": (
        "tiny = graph.Graph()\n"
        "tiny.push('y', tiny.call(aten.exp, tiny.pull('<b>$x$</b>', 'float32', ('n', 2))))\n"
        "shapes = viz.explore(tiny)"
    ),
}


def command(page, name, **arguments):
    script = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args); }"
    page.evaluate(script, [name, arguments])


def wait_for_kernel(page):
    page.wait_for_function(
        "() => { const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session"
        "?.kernel; return kernel?.connectionStatus === 'connected' && kernel.status === 'idle'; }"
    )


def code_cells(page):
    cells = page.evaluate(f"{NOTEBOOK}.content.model.toJSON().cells")
    return [cell for cell in cells if cell["cell_type"] == "code"]


def go_to(page, source):
    """Scroll to the last cell that holds this text, since Jupyter draws only those in sight."""
    index = page.evaluate(
        f"""async source => {{
            const notebook = {NOTEBOOK}.content;
            notebook.activeCellIndex = notebook.widgets.findLastIndex(
                cell => cell.model.sharedModel.getSource().includes(source));
            await notebook.scrollToItem(notebook.activeCellIndex, 'start');
            return notebook.activeCellIndex;
        }}""",
        source,
    )
    panel = page.evaluate(f"{NOTEBOOK}.id")
    return page.locator(f"[id='{panel}'] .jp-Cell[data-windowed-list-index='{index}']")


def python(page, expression):
    """The value of an expression in the notebook's kernel, as its repr."""
    answer = page.evaluate(
        f"""async expression => {{
            const request = {{code: '', silent: true, user_expressions: {{it: expression}}}};
            const kernel = {NOTEBOOK}.sessionContext.session.kernel;
            const reply = await kernel.requestExecute(request).done;
            return reply.content.user_expressions.it;
        }}""",
        expression,
    )
    assert answer["status"] == "ok", answer
    return answer["data"]["text/plain"]


def shown(cell, other_than=None):
    """The address and bytes of a cell's image, once the browser has decoded it."""
    image, address = cell.locator("img").element_handle(), other_than and other_than[0]
    while True:
        address = cell.page.wait_for_function(
            "([image, old]) => image.complete && image.naturalWidth && image.src !== old "
            "&& image.src",
            arg=[image, address],
        ).json_value()
        data = cell.page.evaluate(
            """address => fetch(address).then(reply => reply.arrayBuffer()).then(
                it => btoa(Array.from(new Uint8Array(it), b => String.fromCharCode(b)).join('')),
                () => null)""",  # null: it was replaced meanwhile
            address,
        )
        if data is not None:
            return address, base64.b64decode(data)


def changes(cell, action):
    """Act, and see another picture."""
    cell.locator(".opkit-explorer").wait_for()
    before = shown(cell)
    action()
    after = shown(cell, other_than=before)
    assert after[1].startswith(b"\x89PNG") and after[1] != before[1]


def start(page, source):
    """Add a cell at the end and run it, without waiting for it."""
    cell = {"cell_type": "code", "source": source}
    page.evaluate(f"cell => {{ {NOTEBOOK}.content.model.sharedModel.addCell(cell); }}", cell)
    located = go_to(page, source)
    page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-cell'); }")
    return located


def ended(page):
    """The outputs of the last cell, once it has ended."""
    page.wait_for_function(
        f"""() => {{
            const cell = [...{NOTEBOOK}.content.model.cells].at(-1);
            return cell.executionCount && cell.executionState === 'idle';
        }}""",
        polling=100,
    )
    return code_cells(page)[-1]["outputs"]


def stop(page):
    page.locator(".jp-NotebookPanel [data-command='notebook:interrupt-kernel']").first.click()


def wait_until(page, condition):
    """It is for a state of the kernel's, which cannot answer while it is busy."""
    for _ in range(2400):
        if condition():
            return
        page.wait_for_timeout(100)
    pytest.fail("it never happened")


def type_in(box, text):
    box.click()
    box.press("ControlOrMeta+a")
    box.press_sequentially(text)
    box.press("Enter")


def settle(page):
    """Let the kernel answer the browser, and the browser send back whatever it will."""
    for _ in range(2):
        python(page, "None")
        page.evaluate("() => new Promise(requestAnimationFrame)")


def readouts(cell, name):
    texts = cell.locator(f".opkit-{name} .widget-readout").all_inner_texts()
    return tuple(int(text.replace("\N{MINUS SIGN}", "-")) for text in texts)


def saved(page, lab):
    command(page, "docmanager:save")
    return nbformat.read(lab.folder / TOUR, as_version=4)


@pytest.fixture(scope="module")
def opened(page, lab):
    """The page that the command opens, before anything has run. Gives what an explorer shows."""
    page.goto(f"{lab.url}?token={lab.token}")
    wait_for_kernel(page)
    assert page.evaluate(f"{NOTEBOOK}.context.path") == TOUR
    lesson = next(lab.folder.glob("01_*.ipynb")).name  # the first that has an explorer
    command(page, "docmanager:open", path=lesson, kernelPreference={"shouldStart": False})
    page.wait_for_function(
        f"path => {NOTEBOOK}.context.path === path && {NOTEBOOK}.isRevealed", arg=lesson
    )
    cell = go_to(page, "viz.explore(")
    still = shown(cell)[1], cell.inner_text()
    page.evaluate(f"{NOTEBOOK}.dispose()")
    page.wait_for_function(f"path => {NOTEBOOK}?.context?.path === path", arg=TOUR)
    return still


@pytest.fixture(scope="module")
def tour(page, opened):
    """After Run All, with a cell for each explorer at its end."""
    for name, source in CELLS.items():
        cell = {"cell_type": "code", "source": f"{source}\n{name}"}
        page.evaluate(f"cell => {{ {NOTEBOOK}.content.model.sharedModel.addCell(cell); }}", cell)
    command(page, "notebook:clear-all-cell-outputs")
    page.evaluate("() => { window.jupyterapp.commands.execute('notebook:run-all-cells'); }")
    page.wait_for_function(
        f"""() => {{
            const cells = [...{NOTEBOOK}.content.model.cells].filter(cell => cell.type === 'code');
            const failed = cell => cell.outputs.toJSON().some(out => out.output_type === 'error');
            return cells.at(-1).executionCount || cells.some(failed);
        }}""",
        polling=200,
    )
    return page


def test_the_server_is_on_loopback_and_refuses_a_request_without_the_token(lab):
    address = urlsplit(lab.url)
    assert address.hostname in ("localhost", "127.0.0.1")
    assert len(lab.token) >= 32

    def status(token):
        connection = http.client.HTTPConnection(address.hostname, address.port, timeout=240)
        try:
            headers = {"Authorization": f"token {token}"} if token else {}
            connection.request("GET", "/api/contents", headers=headers)
            return connection.getresponse().status
        finally:
            connection.close()

    assert [status(None), status("wrong"), status(lab.token)] == [403, 403, 200]


def test_before_it_runs_an_explorer_shows_its_still(opened):
    image, text = opened
    assert image.startswith(b"\x89PNG")
    assert "widget" not in text


def test_the_tour_runs_to_its_end_with_no_error(tour):
    cells = code_cells(tour)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [out for out in outputs if out["output_type"] == "error"] == []
    assert [out for out in outputs if out.get("name") == "stderr"] == []
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))


def test_strides_follow_the_keyboard(tour):
    cell = go_to(tour, "viz.explore(x)")
    stride = cell.locator(".opkit-strides").first
    changes(cell, lambda: stride.get_by_role("slider").press("ArrowRight"))
    assert stride.locator(".widget-readout").inner_text() == "2"
    assert python(tour, "x.strides") == "(1, 3)"


def test_dispatch_follows_a_click(tour):
    cell = go_to(tour, "dispatch = ")
    changes(cell, lambda: cell.get_by_label("on CPU", exact=True).click())
    assert python(tour, "'the call fails here' in repr(dispatch)") == "True"
    assert python(tour, "ok.tensor([0.0]).exp().item()") == "1.0"


def test_promotion_follows_a_choice(tour):
    cell = go_to(tour, "promotion = ")

    def choose_the_next():
        cell.locator(".opkit-b select").click()  # while it is shut, Jupyter takes the arrow keys
        tour.keyboard.press("ArrowDown")
        tour.keyboard.press("Enter")

    changes(cell, choose_the_next)
    assert python(tour, "promotion.settings['b']") == "'bfloat16'"


def test_threads_follow_a_button(tour):
    cell = go_to(tour, "threads = ")
    changes(cell, lambda: cell.get_by_title("next").click())
    assert python(tour, "'step 2 of 3: 8 of 8 threads read y' in repr(threads)") == "True"


@pytest.mark.parametrize(("typed", "said"), [("7, 2", "float32[7, 2]"), ("7; 2", "whole numbers")])
def test_shapes_follow_what_is_typed(tour, typed, said):
    cell = go_to(tour, "shapes = ")
    changes(cell, lambda: type_in(cell.locator(".opkit-shape input"), typed))
    assert python(tour, f"{said!r} in repr(shapes)") == "True"
    assert cell.locator(".opkit-input option").text_content() == "<b>$x$</b>"


def test_strides_follow_a_layout_past_the_ends_of_their_sliders(tour):
    cell = start(tour, "wide = viz.explore(ok.TensorDescriptor('int8', (1, 3, 2, 2)))\nwide")
    layout, channels = cell.locator(".opkit-layout select"), cell.locator(".opkit-shape").nth(1)
    changes(cell, lambda: layout.select_option("NHWC"))
    changes(cell, lambda: channels.get_by_role("slider").press("End"))
    settle(tour)
    assert (layout.input_value(), readouts(cell, "strides")) == ("NHWC", (32, 1, 16, 8))
    for move, name, strides in [
        ("strides=(-70, 1, 500, 2), index=(0, 7, 1, 1)", "any strides", (-70, 1, 500, 2)),
        ("layout='NCHW', shape=(1, 2, 1, 2)", "NCHW", (4, 2, 2, 1)),  # the ranges shrink
    ]:
        python(tour, f"wide.set({move}) and None")
        settle(tour)
        assert (layout.input_value(), readouts(cell, "strides")) == (name, strides)
        assert python(tour, "wide.settings['strides']") == str(strides)
        assert python(tour, "wide.settings['index']") == str(readouts(cell, "index"))


# It leaves a file as it sends each launch to the simulator, and never ends in a block of over 4.
ENDLESS_CUDA = """import pathlib
from opkit.backends.cuda.simulator.driver import WorkerProcess
if not hasattr(WorkerProcess, "plain_ask"):
    WorkerProcess.plain_ask = plain_ask = WorkerProcess.ask
    WorkerProcess.ask = lambda *args: pathlib.Path("begun").touch() or plain_ask(*args)
source = "__global__ void f(float* y) { y[threadIdx.x] = 0; while (blockDim.x > 4); }"
spin = ok.cuda.Kernel(source, "f")
y = ok.tensor([0.0] * 8, device="sim")
"""
ENDLESS_CPP = """import pathlib
begin, one = pathlib.Path("begun").touch, ok.tensor([0.0])
source = "void f(ok::Range, float* y, int forever) { while (forever) {} *y += 1; }"
loop = ok.cpu.Kernel(source, "f")
"""


def stop_once_begun(page, lab, action):
    begun = lab.folder / "begun"
    begun.unlink(missing_ok=True)
    action()
    wait_until(page, begun.exists)
    page.wait_for_timeout(300)  # so that Stop usually finds it in native code; any time must do
    stop(page)


def test_stop_during_an_explorers_launch_puts_the_control_back(tour, lab):
    cell = start(tour, f"{ENDLESS_CUDA}spun = viz.explore(spin, 1, 4, y, timeout=900)\nspun")
    box, note = cell.locator(".opkit-block input"), cell.locator(".opkit-note")
    box.wait_for()
    before = shown(cell)[1]
    stop_once_begun(tour, lab, lambda: type_in(box, "8"))
    note.get_by_text("Stopped").wait_for()
    assert (box.input_value(), shown(cell)[1]) == ("4", before)
    changes(cell, lambda: type_in(box, "2"))
    note.wait_for(state="hidden")
    assert python(tour, "'2 of 2 threads' in repr(spun)") == "True"


@pytest.mark.parametrize(
    ("endless", "after", "answer"),
    [
        pytest.param(
            f"{ENDLESS_CUDA}spin.launch(1, 8, y, timeout=900)",
            "spin.launch(1, 4, y) or y.sum().item()",
            "0.0",
            id="cuda",
        ),
        pytest.param(
            f"{ENDLESS_CPP}loop.launch(1, one, 0); begin(); loop.launch(1, one, 1)",
            "loop.launch(1, one, 0) or one.item()",
            "2.0",
            id="c++",
        ),
        pytest.param(
            "ones = ok.tensor([1.0]).expand(10**12); ones[:10**6].sum()\n"
            "open('begun', 'w').close(); ones.sum()",
            "ones[:10**6].sum().item()",
            "1000000.0",
            id="sum",
        ),
    ],
)
def test_stop_ends_an_endless_kernel_and_the_next_cell_works(tour, lab, endless, after, answer):
    stop_once_begun(tour, lab, lambda: start(tour, endless))
    assert ended(tour)[-1]["ename"] == "KeyboardInterrupt"
    start(tour, after)
    assert ended(tour)[-1]["data"]["text/plain"] == answer


SLOW = """import pathlib, threading, time
from opkit.core import progress
progress.PATIENCE = 0.1
def step():
    with progress.slow("<b>waiting</b>", 4) as advance:
        advance()
        while not pathlib.Path("enough").exists():
            advance(0), time.sleep(0.02)
"""


@pytest.mark.parametrize("ending", ["success", "thread", "stop"])
def test_a_slow_step_shows_a_bar_and_leaves_nothing(tour, lab, ending):
    enough = lab.folder / "enough"
    enough.unlink(missing_ok=True)
    call = "t = threading.Thread(target=step); t.start(); t.join()"
    cell = start(tour, f"# {ending}\n{SLOW}{call if ending == 'thread' else 'step()'}")
    bar = cell.locator("progress")
    assert (bar.get_attribute("value"), bar.get_attribute("max")) == ("1", "4")
    assert "opkit: <b>waiting</b>, 1 of 4" in cell.locator(".jp-OutputArea").inner_text()
    assert saved(tour, lab).cells[-1].outputs == []
    stop(tour) if ending == "stop" else enough.touch()
    ended(tour)
    bar.wait_for(state="detached")
    left = [output.get("ename") for output in saved(tour, lab).cells[-1].outputs]
    assert left == ["KeyboardInterrupt"] * (ending == "stop")
    assert cell.locator(".jp-OutputArea-child").count() == len(left)


COMMANDS = "opkit --version; command -v python; command -v pip"


def assert_from_this_environment(text):
    folder = Path(sys.executable).parent
    assert text.splitlines() == [f"opkit {__version__}", f"{folder}/python", f"{folder}/pip"]


def test_a_cell_finds_this_environments_commands(tour):
    start(tour, f"!{COMMANDS}")
    assert_from_this_environment("".join(output["text"] for output in ended(tour)))


def test_a_terminal_finds_this_environments_commands(tour, lab):
    tour.evaluate(
        """async line => {
            const terminal = await window.jupyterapp.serviceManager.terminals.startNew();
            terminal.send({type: 'stdin', content: [line]});
        }""",
        f"({COMMANDS}) > partial 2>&1; mv partial found\r",
    )
    wait_until(tour, (lab.folder / "found").exists)
    assert_from_this_environment((lab.folder / "found").read_text(encoding="utf-8"))


def test_what_the_learner_saves_holds_stills_and_no_widget(tour, lab):
    notebook = saved(tour, lab)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [cell.outputs[0] for cell in cells if "viz.explore(" in cell.source]
    assert len(outputs) >= 5
    assert all(set(output.data) == {"image/png", "text/plain"} for output in outputs)
    assert "widgets" not in notebook.metadata
