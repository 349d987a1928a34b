"""gdb commands that show libst's threads, in a live process or a core file.

    (gdb) source st-gdb.py
    (gdb) st threads
    (gdb) st bt 7

They only read memory, and take the layout of everything from libst's debug information.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import gdb
import gdb.unwinder

WORD_SIZE = 8
MAX_BORROWED_STACK_COUNT = 64  # bounds the loop if the list of borrowed stacks is corrupt

# For each architecture: the size in words of a context that md.S saves, and each register's index.
CONTEXT_LAYOUTS = {
    "i386:x86-64": (7, dict(r15=0, r14=1, r13=2, r12=3, rbx=4, rbp=5, pc=6)),
    "aarch64": (20, dict(x29=0, x30=1, pc=1, **{f"x{19 + n}": 2 + n for n in range(10)})),
    "riscv:rv64": (26, dict(ra=24, pc=24, fp=0, **{f"s{n}": 2 * n for n in range(1, 12)})),
}


# ---- Memory ----


def read_bytes(address: int, size: int) -> bytes:
    return bytes(gdb.selected_inferior().read_memory(address, size))


def read_words(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}Q", read_bytes(address, count * WORD_SIZE))


@functools.lru_cache(maxsize=None)
def get_layout(name: str) -> tuple[int, dict[str, tuple[int, int]]]:
    """Returns a struct's size, and the offset and size of each field."""
    try:
        value_type = gdb.lookup_type("struct " + name).strip_typedefs()
    except gdb.error:
        value_type = None
    if value_type is None or not value_type.fields():
        raise gdb.GdbError(
            "st: no debug information for libst. Either the program has not loaded it yet, "
            "or it was stripped or built without -g."
        )
    return value_type.sizeof, collect_fields(value_type, 0)


def collect_fields(value_type: gdb.Type, base_offset: int) -> dict[str, tuple[int, int]]:
    """Maps field names to offsets and sizes, including the members of anonymous unions."""
    fields = {}
    for field in value_type.fields():
        offset = base_offset + field.bitpos // 8
        if field.name:
            fields[field.name] = (offset, field.type.sizeof)
        else:
            fields.update(collect_fields(field.type, offset))
    return fields


class Record:
    """A C struct whose fields are read as unsigned integers. Far faster than gdb.Value."""

    def __init__(self, name: str, address: int) -> None:
        self.size, self.fields = get_layout(name)
        self.address = address
        self.data = read_bytes(address, self.size)

    @classmethod
    def from_field_address(cls, name: str, field: str, address: int) -> Record:
        return cls(name, address - get_layout(name)[1][field][0])

    def get_bytes(self, field: str) -> bytes:
        offset, size = self.fields[field]
        return self.data[offset : offset + size]

    def __getitem__(self, field: str) -> int:
        return int.from_bytes(self.get_bytes(field), "little")

    def get_address(self, field: str) -> int:
        return self.address + self.fields[field][0]


def iterate_links(head: int) -> Iterator[int]:
    """Yields a list's links. Tolerates a process that stopped while modifying it."""
    seen = {head}
    link = read_words(head, 1)[0]
    while link and link not in seen:
        yield link
        seen.add(link)
        link = read_words(link, 1)[0]


def get_symbol_address(name: str) -> int:
    symbol = gdb.lookup_global_symbol(name) or gdb.lookup_static_symbol(name)
    return int(symbol.value().address)


def get_constant(name: str) -> int:
    return int(gdb.lookup_static_symbol(name).value())


def get_function_name(address: int) -> str:
    block = gdb.block_for_pc(address)
    while block and not (block.function and block.superblock.is_static):
        block = block.superblock
    if block:
        return block.function.print_name
    found = gdb.execute(f"info symbol {address:#x}", to_string=True)
    return found.split(" in section ")[0] if " in section " in found else f"{address:#x}"


# ---- Threads ----


class Thread(Record):
    def __init__(self, vp: VP, address: int, info_address: int) -> None:
        super().__init__("_st_thread", address)
        self.vp, self.info_address, self.id = vp, info_address, self["id"]
        self.state = vp.states[self["state"]]
        self.running = address == vp["current"]

    def get_name(self) -> str:
        info = Record("st__debug_info", self.info_address)
        text = info.get_bytes("name").split(b"\0")[0] if info["named_thread_id"] == self.id else b""
        escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\x%02x" % match[0][0], text)
        return escaped.decode()

    def get_label(self) -> str:
        name = self.get_name()
        return f'thread {self.id} "{name}"' if name else f"thread {self.id}"

    def get_wait_type(self) -> str:
        value_type = gdb.lookup_type("struct st__wait_type").pointer()
        return gdb.Value(self["wait_type"]).cast(value_type)["name"].string()

    def get_status(self) -> str:
        if self.running:
            return "running"
        status_names = {"ST__ZOMBIE": "zombie", "ST__PARKED": "waiting", "ST__NEW": "new"}
        return status_names.get(self.state, "runnable")

    def iterate_waiters(self) -> Iterator[Record]:
        """Yields its st__waiter structs, which are on its stack and may be missing from a core."""
        address = self["waiters"]
        with contextlib.suppress(gdb.MemoryError):
            while address:
                waiter = Record("st__waiter", address)
                yield waiter
                address = waiter["sibling"]

    def iterate_contexts(self) -> Iterator[int | None]:
        """Yields the saved context of each of its stacks, innermost first; None if running."""
        yield None if self.running else self["context"]
        borrowed = self["borrowed_stack"]
        for _ in range(MAX_BORROWED_STACK_COUNT):
            if not borrowed:
                return
            stack = Record("_st_thread", borrowed)
            yield stack["resumer_context"]
            borrowed = stack["borrowed_stack"]


class VP(Record):
    def __init__(self, address: int) -> None:
        super().__init__("st__vp", address)
        self.states = {f.enumval: f.name for f in gdb.lookup_type("enum st__thread_state").fields()}
        primordial_info = self.get_address("primordial_debug_info")
        self.records = [Thread(self, self.get_address("primordial"), primordial_info)]
        for chunk in self.get_chunks():
            for i in range(chunk["initialized_count"]):
                thread = chunk["threads"] + i * get_layout("_st_thread")[0]
                info_address = chunk["debug_infos"] + i * get_layout("st__debug_info")[0]
                self.records.append(Thread(self, thread, info_address))
        self.threads = sorted(filter(self.is_user_thread, self.records), key=lambda t: t.id)

    def is_user_thread(self, thread: Thread) -> bool:
        return thread.state not in ("ST__FREE", "ST__RESERVED") and thread.address != self["idle"]

    def get_chunks(self) -> list[Record]:
        head = Record("st__stacks", self.get_address("stacks")).get_address("chunks")
        links = iterate_links(head)
        return [Record.from_field_address("st__chunk", "link", link) for link in links]

    def find_os_thread(self) -> gdb.InferiorThread | None:
        threads = gdb.selected_inferior().threads()
        return next((t for t in threads if t.ptid[1] == self["os_thread_id"]), None)

    def get_title(self) -> str:
        thread = self.find_os_thread()
        return f"VP of OS thread {self['os_thread_id']}" + (
            f" (gdb's thread {thread.num})" if thread else ""
        )


def get_all_vps() -> list[VP]:
    get_layout.cache_clear()
    link = get_layout("st__vp")[1]["link"][0]
    if not gdb.selected_inferior().threads():
        raise gdb.GdbError("st: there is no process or core file.")
    vps = [VP(address - link) for address in iterate_links(get_symbol_address("st__registry"))]
    if not vps:
        raise gdb.GdbError("st: there is no VP; st_init() has not been called.")
    return vps


class WaitGraph:
    """Derives what a VP's threads wait for, as core/debug/wait_graph.c does."""

    def __init__(self, vp: VP) -> None:
        self.vp = vp
        self.mutex_wait_type = get_symbol_address("st__mutex_wait_type")
        self.by_id = {t.id: t for t in vp.threads}
        self.joined = {t["joiner"]: t for t in vp.threads if t["joiner"]}
        self.queues = {}
        by_link = {t.get_address("link"): t for t in vp.records}
        # A channel's queue holds the waiters of selects among its threads.
        lists = {r.address: r["list"] for thread in vp.threads for r in thread.iterate_waiters()}
        for thread in vp.threads:
            link = thread.get_address("link")
            previous = Record("st__link", link)["prev"]
            if thread.state == "ST__PARKED" and previous not in by_link and link not in self.queues:
                queue = lists.get(previous, previous)
                with contextlib.suppress(gdb.MemoryError):
                    self.queues.update((member, queue) for member in iterate_links(queue))

    def describe_list(self, address: int) -> str:
        """Returns `fd N` if the list at address is in a poller slot, or else the address."""
        poller = Record("st__poller", self.vp.get_address("poller"))
        slot = Record.from_field_address("st__slot", "watches", address)
        page, index = divmod(slot["fd"], get_constant("ST__SLOTS_PER_PAGE"))
        if page < poller["page_count"]:
            page_address = read_words(poller["pages"] + page * WORD_SIZE, 1)[0]
            if page_address + index * slot.size == slot.address:
                return f"fd {slot['fd']}"
        return f"{address:#x}"

    def describe_objects(self, thread: Thread) -> list[str]:
        queue = self.queues.get(thread.get_address("link"))
        if queue and thread["wait_type"] == self.mutex_wait_type:
            owner = Record.from_field_address("_st_mutex", "waiters", queue)["owner"]
            owner_thread = self.by_id.get(owner)
            exit_note = "" if owner_thread and owner_thread.state != "ST__ZOMBIE" else " (exited)"
            label = owner_thread.get_label() if owner_thread else f"thread {owner}"
            return [f"{queue:#x} held by {label}{exit_note}"]
        if queue:
            return [f"{queue:#x}"]
        if thread.address in self.joined:
            return [self.joined[thread.address].get_label()]
        found = [self.describe_list(waiter["list"]) for waiter in thread.iterate_waiters()]
        if thread["waiters"] and not found:
            raise gdb.MemoryError()
        return found[::-1]

    def describe_wait(self, thread: Thread) -> str:
        if thread.get_status() != "waiting":
            return ""
        try:
            return f"{thread.get_wait_type()} {', '.join(self.describe_objects(thread))}".strip()
        except gdb.MemoryError:
            return f"{thread.get_wait_type()} (its stack cannot be read)"


# ---- Backtraces ----


class FrameId:
    def __init__(self, sp: gdb.Value, pc: gdb.Value) -> None:
        self.sp, self.pc = sp, pc


class ContextUnwinder(gdb.unwinder.Unwinder):
    """Presents a saved context to gdb as the caller of the newest frame.

    A core file's registers cannot be set, and a live process's must not be modified.
    """

    def __init__(self) -> None:
        super().__init__("libst")
        self.newest_frame_key = self.registers = None

    def __call__(self, frame: gdb.PendingFrame) -> gdb.UnwindInfo | None:
        if not self.registers:
            return None
        sp, pc = frame.read_register("sp"), frame.read_register("pc")
        if (int(sp), int(pc)) != self.newest_frame_key:
            return None
        below = gdb.Value(self.registers["sp"] - WORD_SIZE).cast(sp.type)
        info = frame.create_unwind_info(FrameId(below, pc))
        for name, number in self.registers.items():
            value_type = frame.read_register(name).type
            info.add_saved_register(name, gdb.Value(struct.pack("<Q", number), value_type))
        return info


UNWINDER = ContextUnwinder()
gdb.unwinder.register_unwinder(None, UNWINDER, replace=True)


def get_sp_and_pc(frame: gdb.Frame) -> tuple[int, int]:
    return int(frame.read_register("sp")), frame.pc()


def format_current_frames(options: str) -> list[str]:
    """Returns the text of each frame in gdb's backtrace, without its number."""
    try:
        text = gdb.execute("backtrace " + options, to_string=True)
    except gdb.MemoryError:
        raise
    except gdb.error as error:
        raise gdb.GdbError(f"st: {error}") from None
    return re.split(r"^#\d+ +", text, flags=re.MULTILINE)[1:]


def format_context_frames(context: int, options: str) -> list[str]:
    size, indexes = CONTEXT_LAYOUTS[gdb.newest_frame().architecture().name()]
    saved = read_words(context, size)
    registers = {name: saved[index] for name, index in indexes.items()}
    registers["sp"] = context + size * WORD_SIZE
    registers["pc"] &= (1 << 48) - 1  # aarch64 may have signed it
    if not registers["pc"]:
        raise gdb.MemoryError()

    # gdb would stop at the newest frame if that were main's.
    frame, skipped_count = gdb.newest_frame(), 1
    while frame.type() == gdb.INLINE_FRAME:
        frame, skipped_count = frame.older(), skipped_count + 1
    if frame.name() == "main":
        options = "-past-main " + options
    UNWINDER.newest_frame_key, UNWINDER.registers = get_sp_and_pc(frame), registers
    try:
        gdb.invalidate_cached_frames()
        return format_current_frames(options)[skipped_count:]
    finally:
        UNWINDER.registers = None
        gdb.invalidate_cached_frames()


def print_backtrace(thread: Thread, options: str) -> None:
    if thread.state in ("ST__NEW", "ST__ZOMBIE"):
        print("No stack: it has " + ("exited." if thread.state == "ST__ZOMBIE" else "not started."))
        return
    # A count applies to all of the thread's stacks together, so gdb is not given it.
    options, count = re.fullmatch(r"(.*?)((?<!\S)-?\d+)?", options).groups()
    frames = []
    try:
        for context in thread.iterate_contexts():
            if context is not None:
                frames += format_context_frames(context, options)
            elif thread.vp.find_os_thread():
                thread.vp.find_os_thread().switch()
                frames += format_current_frames(options)
    except gdb.MemoryError:
        frames.append("(cannot be read; to make a whole core file from gdb, use `st core`)\n")
    count = int(count or len(frames))
    numbered = list(enumerate(frames))
    for number, text in numbered[count:] if count < 0 else numbered[:count]:
        gdb.write(f"#{number:<2} {text}")


# ---- Core files ----


def iterate_load_segments(core: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """Yields the file offset, address and size of each part of memory that a core file holds."""
    table, entry_size, count = struct.unpack("<32xQ14xHH", core.read(58))
    core.seek(table)
    for entry in [core.read(entry_size) for _ in range(count)]:
        value_type, offset, address, size = struct.unpack_from("<I4xQQ8xQ", entry)
        if value_type == 1:
            yield offset, address, size


def iterate_used_stacks(vp: VP) -> Iterator[tuple[int, int]]:
    for chunk in vp.get_chunks():
        span_size = Record("st__pool", chunk["pool"])["span_size"]
        for i in range(chunk["initialized_count"]):
            if Record("_st_thread", chunk["threads"] + i * get_layout("_st_thread")[0])["state"]:
                yield chunk["base"] + (i + 1) * chunk["slot_size"] - span_size, span_size


def write_core(path: str) -> None:
    """Runs gcore, which truncates a mapping at its first guard, and adds the missing stacks."""
    stacks = [stack for vp in get_all_vps() for stack in iterate_used_stacks(vp)]
    stacks.sort(reverse=True)
    gdb.execute("generate-core-file " + path, to_string=True)
    with open(path, "r+b") as core:
        for offset, address, size in sorted(iterate_load_segments(core), key=lambda part: part[1]):
            while stacks and stacks[-1][0] < address + size:
                bottom, span = stacks.pop()
                used = read_bytes(bottom, span).lstrip(b"\0")
                if bottom >= address:
                    core.seek(offset + bottom + span - len(used) - address)
                    core.write(used)
    print(f"Saved corefile {path}")


# ---- Commands ----


class St(gdb.Command):
    """Show libst's green threads."""

    def __init__(self) -> None:
        super().__init__("st", gdb.COMMAND_STACK, prefix=True)


class StThreads(gdb.Command):
    """List each VP's threads, with their state and what they wait on.
Usage: st threads"""

    def __init__(self) -> None:
        super().__init__("st threads", gdb.COMMAND_STACK, gdb.COMPLETE_NONE)

    def invoke(self, argument: str, from_tty: bool) -> None:
        get_cached_name = functools.lru_cache(maxsize=None)(get_function_name)
        for vp in get_all_vps():
            graph = WaitGraph(vp)
            rows = [("  Id", "Name", "State", "Started at", "Waits on")] + [
                (
                    f"{'*' if t.running else ' '} {t.id}",
                    t.get_name() or "-",
                    t.get_status(),
                    get_cached_name(t["start"]) if t["start"] else "(primordial)",
                    graph.describe_wait(t),
                )
                for t in vp.threads
            ]
            widths = [max(map(len, column)) for column in zip(*rows)]
            print(vp.get_title())
            for row in rows:
                print("  ".join(map(str.ljust, row, widths)).rstrip())


class StBacktrace(gdb.Command):
    """Print the frames of one thread, or of all.
Usage: st bt ID|all [OPTION]... [COUNT]
The options and the count are those of backtrace, such as -full."""

    def __init__(self) -> None:
        super().__init__("st bt", gdb.COMMAND_STACK, gdb.COMPLETE_NONE)

    def invoke(self, argument: str, from_tty: bool) -> None:
        thread_id, _, options = argument.strip().partition(" ")
        if thread_id != "all" and not thread_id.isdecimal():
            raise gdb.GdbError("Usage: st bt ID|all [OPTION]... [COUNT]")
        selection = [
            (vp, [t for t in vp.threads if thread_id == "all" or t.id == int(thread_id)])
            for vp in get_all_vps()
        ]
        if thread_id != "all" and not any(threads for _, threads in selection):
            raise gdb.GdbError(f"st: there is no thread {thread_id}.")
        selected, level = gdb.selected_thread(), gdb.selected_frame().level()
        try:
            for vp, threads in selection:
                graph = WaitGraph(vp) if threads else None
                for thread in threads:
                    status = f"{thread.get_status()} {graph.describe_wait(thread)}".rstrip()
                    print(f"\n{thread.get_label()}, {status}")
                    print_backtrace(thread, options)
        finally:
            selected.switch()
            gdb.execute(f"select-frame level {level}")


class StCore(gdb.Command):
    """Save a core file, as gcore does, but with every thread's stack.
Usage: st core FILE"""

    def __init__(self) -> None:
        super().__init__("st core", gdb.COMMAND_FILES, gdb.COMPLETE_FILENAME)

    def invoke(self, argument: str, from_tty: bool) -> None:
        if not argument.strip():
            raise gdb.GdbError("Usage: st core FILE")
        write_core(os.path.expanduser(argument.strip()))


St()
StThreads()
StBacktrace()
StCore()
