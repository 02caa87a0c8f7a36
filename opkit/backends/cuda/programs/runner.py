"""Running a program: serving its calls until it ends, and saying what it left undone."""

import contextlib
import ctypes
import signal
from collections.abc import Sequence
from pathlib import Path

from opkit.backends.cuda import sources
from opkit.backends.cuda.programs.build import Options, build
from opkit.backends.cuda.programs.context import Context, Settings
from opkit.backends.cuda.programs.messages import Notes, host_fault, only_a_stand_in
from opkit.backends.cuda.programs.process import Call, Crashed, Ended, Process
from opkit.backends.cuda.programs.runtime_api import Error, Runtime
from opkit.backends.faults import KernelFault
from opkit.core.errors import DeviceError, OpkitError

_MOST_LISTED = 8
_CRASHES = {
    "SIGSEGV": "touches memory that is not its own, or overflows its stack",
    "SIGBUS": "touches memory that is not its own",
    "SIGFPE": "divides an integer by zero",
    "SIGABRT": "aborts",
}
_WINDOWS_CTRL_C, _WINDOWS_FAILURES = 0xC000013A, range(0xC0000000, 0xD0000000)  # exit statuses


def run_program(
    files: Sequence[Path], options: Options, arguments: Sequence[str], settings: Settings
) -> int:
    """Build it, run it, and return its exit status. A fault that ends it is raised.

    After a fault that it survived, the status is not 0.
    """
    executable = build(files, options)
    try:
        process = Process(executable.path, [files[0].stem, *arguments], settings.relay)
    except OSError as error:
        raise DeviceError(
            f"the program cannot be started: {error.strerror}.\n"
            "Set OPKIT_CACHE_DIR to a folder from which programs may run."
        ) from None
    with contextlib.closing(process):
        context = Context(process, executable.device_code, options.card, settings)
        with contextlib.closing(context.simulator):
            runtime = Runtime(context, options.card)
            _serve(runtime)
            status = process.wait()
    for failure in list(dict.fromkeys(runtime.unseen))[:_MOST_LISTED]:
        context.notes.say(f"warning: {failure}")
    if status == 0:
        _report_leaks(context)
    return _exit_status(status, context.notes) or int(bool(context.notes.faults))


def _exit_status(status: int, notes: Notes) -> int:
    """Ours, for the program's. If the system ended the program, a note says so."""
    if status == _WINDOWS_CTRL_C:
        status = -signal.SIGINT
    if status < 0:
        if (name := signal.Signals(-status).name) not in ("SIGINT", "SIGPIPE"):
            notes.say(f"the program was ended by {name}.")
        return 128 - status
    if status in _WINDOWS_FAILURES:
        notes.say(f"the program was ended by Windows, with status {status:#x}.")
    return ctypes.c_int32(status).value  # Windows gives it unsigned, and sys.exit takes it signed


def _serve(runtime: Runtime) -> None:
    context, process = runtime.context, runtime.process
    try:
        while True:
            call = process.next_call()
            if call.name == "crash":
                raise Crashed(call)
            try:
                result = _result(runtime, call)
                context.watch_unwaited()
                process.answer(result)
            except OpkitError:
                context.flush_printed()
                raise
    except Ended:
        return
    except Crashed as crash:
        process.wait()  # for it to write what it has printed
        raise _crash(crash.args[0]) from None


def _result(runtime: Runtime, call: Call) -> int:
    if call.name == "register":
        runtime.context.register(*call.arguments)
    elif call.name == "const":
        runtime.context.show_value(*call.arguments)
    elif call.name == "stand_in":
        _warn_of_stand_in(runtime.context, call)
    elif call.name == "host_free":
        runtime.check_host_free(call.site, *call.arguments)
    elif call.name == "exit":
        _exit(runtime.context)
    elif call.name == "host_access":
        raise _host_access(runtime.context, call)
    elif call.name == "unwritten":
        _warn_of_unwritten(runtime.context, call)
    elif call.name == "unwaited":
        _check_unwaited(runtime.context, call)
    else:
        try:
            return runtime.serve(*call)
        except KernelFault as fault:
            if "Launch" in call.name:
                raise
            if not runtime.context.settings.keep_going:
                raise fault.within(call.name) from None
            runtime.context.notes.survive(fault.within(call.name))
            runtime.last_error = Error.InvalidValue  # as CUDA has it
            return runtime.last_error
    return 0


def _exit(context: Context) -> None:
    if context.has_printed:
        context.flush_printed()
        context.notes.say(
            "warning: the program ends without waiting for a kernel that prints, so on a GPU that "
            "output may be lost. Call cudaDeviceSynchronize() after the launch."
        )


def _warn_of_stand_in(context: Context, call: Call) -> None:
    if variable := context.stood_for(call.arguments[0]):
        story = f"at {sources.shown(call.site)} the host uses {variable.name}"
        context.notes.say(f"warning: {story}. {only_a_stand_in(variable)}")


def _warn_of_unwritten(context: Context, call: Call) -> None:
    """The value may go unused, so this is no fault. But a NaN passes `if (fabs(a - b) > 1e-5)`."""
    if source := context.memory.unwritten_source(call.arguments[0]):
        context.notes.say(
            f"warning: at {sources.shown(call.site)} the host reads a value that nothing has "
            f"written, copied from {source}. Here it is a NaN or a huge integer, and on a GPU it "
            "could be anything."
        )


def _check_unwaited(context: Context, call: Call) -> None:
    """A volatile or atomic access is a program's own way to wait, as when it polls a flag."""
    start, size, writes, is_signal = call.arguments
    if is_signal:
        context.streams.wait_for_all()
    elif use := context.streams.racing_with(start, size, bool(writes)):
        offset = max(start - use.allocation.host, 0)
        story = (
            f"the host {'writes' if writes else 'reads'} byte {offset:,} of {use.allocation}, "
            f"while {use.work.name} may still be {'writing' if use.writes else 'reading'} it."
        )
        remedy = "Wait for it first, with cudaDeviceSynchronize() or cudaStreamSynchronize(stream)."
        fault = host_fault("race", call.site, story, remedy)
        if not context.settings.keep_going:
            raise fault
        context.notes.survive(fault)
        context.streams.wait_for_all()


def _host_access(context: Context, call: Call) -> KernelFault:
    if not (found := context.memory.find(call.arguments[0])):
        story = f"the host touches {call.arguments[0]:#x}, which is no address."
        return host_fault("crash", call.site, story, "Check that the pointer is set.")
    allocation, offset = found
    story = f"the host touches byte {offset:,} of {allocation}."
    if allocation.freed:
        return host_fault("use after free", call.site, story)
    remedy = "Only kernels can reach it: use cudaMemcpy, or allocate it with cudaMallocManaged."
    return host_fault("device pointer on the host", call.site, story, remedy)


def _crash(call: Call) -> KernelFault:
    name = signal.Signals(call.arguments[0]).name
    return host_fault("crash", call.site, f"the host {_CRASHES.get(name, 'traps')} ({name}).")


def _report_leaks(context: Context) -> None:
    """One line for each call that made some."""
    leaks: dict[str, list[str]] = {}
    for allocation in context.memory.live():
        leaks.setdefault(allocation.made, []).append(str(allocation))
    for first, *others in list(leaks.values())[:_MOST_LISTED]:
        more = f", nor {len(others):,} more from that line" * bool(others)
        context.notes.say(f"warning: leak: the program never frees {first}{more}.")
    if len(leaks) > _MOST_LISTED:
        context.notes.say(f"warning: {len(leaks) - _MOST_LISTED} other lines leak too.")
