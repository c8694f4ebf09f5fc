"""Executes a CDNA code object over a grid, as a driver behind the real planner and launcher.

Waves run one after another up to each barrier. Registers, LDS, the result and the workspace start
as NaN. Not modelled: hazard no-ops, caches, timing, and the matrix cores' rounding and flushing.
"""

import ctypes
from dataclasses import dataclass
from itertools import product

import numpy as np
from amd import memory_access, scalar_alu, vector_alu  # noqa: F401 (they register their handlers)
from amd.instruction import EXEC, VCC, VGPR_BASE, ExecutionError, Operand, parse_instruction
from amd.semantics import execute_instruction
from amd.wave_state import LANE_COUNT, LANES, POISON_BYTE, Memory, Wave, pack_mask

from torch_mmaops import _C
from torch_mmaops.runtime.gpu.backend import GpuBackend
from torch_mmaops.runtime.program import create_params, create_step

MAX_WAVE_INSTRUCTIONS = 200_000  # A wave that exceeds it is taken not to terminate.
KERNARG_ADDRESS = 0x1000  # Below any host allocation.
WRITABLE_SLOTS = (int(_C.Slot.OUT), int(_C.Slot.WORKSPACE))
SLOT_COUNT = int(_C.Slot.WORKSPACE) + 1
# The size of each user SGPR group, by its bit in the kernel descriptor's code properties.
USER_SGPR_COUNTS = (4, 2, 2, 2, 2, 2, 1)
KERNARG_POINTER_BIT = 3

BRANCH_CONDITIONS = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not wave.read_scalar(Operand(VCC, 2), "b64"),
    "s_cbranch_vccnz": lambda wave: wave.read_scalar(Operand(VCC, 2), "b64"),
    "s_cbranch_execz": lambda wave: not wave.active.any(),
    "s_cbranch_execnz": lambda wave: wave.active.any(),
}


class Geometry(ctypes.Structure):
    """The leading fields of csrc/common/host_kernel.h's."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
    )


class Span(ctypes.Structure):
    _fields_ = (("address", ctypes.c_uint64), ("byte_count", ctypes.c_int64))

    def view_bytes(self):
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.byte_count).from_address(self.address))


HostKernel = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(Geometry), ctypes.POINTER(Span)
)


class Kernel:
    def __init__(self, code_object, executed_mnemonics):
        self.code_object, self.executed_mnemonics = code_object, executed_mnemonics
        self.instructions = [parse_instruction(text) for _, text in code_object.lines]
        self.indices = {offset: index for index, (offset, _) in enumerate(code_object.lines)}

    def build_arguments(self, params_address, geometry):
        """The kernarg segment: Params and the hidden arguments, as the metadata lays them out."""
        metadata = self.code_object.metadata
        # The segment is allocated in 64-byte lines, and a wide scalar load may read into the last.
        segment = np.full(-(-metadata[".kernarg_segment_size"] // 64) * 64, POISON_BYTE, np.uint8)
        hidden = {}
        for axis, count, size in zip("xyz", geometry.grid, (geometry.threads, 1, 1), strict=True):
            hidden |= {f"block_count_{axis}": count, f"group_size_{axis}": size}
            hidden[f"remainder_{axis}"] = 0
        for argument in metadata[".args"]:
            offset, size = argument[".offset"], argument[".size"]
            kind = argument[".value_kind"].removeprefix("hidden_")
            if kind == "by_value":
                segment[offset : offset + size] = list(ctypes.string_at(params_address, size))
            elif kind in hidden:
                segment[offset : offset + size] = list(hidden[kind].to_bytes(size, "little"))
        return segment

    def initialize_wave(self, wave, workgroup, first_thread, thread_count):
        properties, rsrc2 = self.code_object.code_properties, self.code_object.pgm_rsrc2
        kernarg_sgpr = sum(
            USER_SGPR_COUNTS[bit] for bit in range(KERNARG_POINTER_BIT) if properties >> bit & 1
        )
        wave.write_scalar(Operand(kernarg_sgpr, 2), KERNARG_ADDRESS)
        # Bits 1 to 5 count the user SGPRs. The workgroup ids that bits 7 to 9 enable follow them.
        enabled_ids = [workgroup[axis] for axis in range(3) if rsrc2 >> 7 + axis & 1]
        for sgpr, workgroup_id in enumerate(enabled_ids, start=rsrc2 >> 1 & 0x1F):
            wave.write_scalar(Operand(sgpr, 1), workgroup_id)
        wave.registers[VGPR_BASE] = first_thread + LANES
        wave.write_scalar(Operand(EXEC, 2), pack_mask(first_thread + LANES < thread_count))

    def run_wave(self, wave):
        """A generator that yields at each barrier."""
        index = 0
        for _ in range(MAX_WAVE_INSTRUCTIONS):
            instruction, offset = self.instructions[index], self.code_object.lines[index][0]
            mnemonic = instruction.mnemonic
            self.executed_mnemonics.add(mnemonic)
            index += 1
            try:
                if mnemonic == "s_endpgm":
                    return
                if mnemonic == "s_barrier":
                    if wave.counters.queues["lds"]:
                        raise ExecutionError("a wave reaches s_barrier with LDS accesses in flight")
                    yield True
                elif mnemonic not in BRANCH_CONDITIONS:
                    execute_instruction(wave, instruction)
                elif BRANCH_CONDITIONS[mnemonic](wave):
                    distance = scalar_alu.sign_extend(instruction.operands[0].constant, 16)
                    index = self.indices[offset + 4 + 4 * distance]
            except Exception as error:
                raise ExecutionError(f"{offset:#x} `{instruction.text}`: {error!r}") from error
        raise ExecutionError(f"a wave exceeds MAX_WAVE_INSTRUCTIONS={MAX_WAVE_INSTRUCTIONS}")

    def run_workgroup(self, global_memory, geometry, workgroup):
        lds_bytes = self.code_object.metadata[".group_segment_fixed_size"] + geometry.shared_bytes
        lds = Memory("LDS", [(0, np.full(lds_bytes, POISON_BYTE, np.uint8), True)])
        running = []
        for first_thread in range(0, geometry.threads, LANE_COUNT):
            wave = Wave(global_memory, lds)
            self.initialize_wave(wave, workgroup, first_thread, geometry.threads)
            running.append(self.run_wave(wave))
        while running:
            running = [generator for generator in running if next(generator, False)]

    def launch(self, params_address, geometry, spans):
        if geometry.threads > self.code_object.metadata[".max_flat_workgroup_size"]:
            raise ExecutionError(f"threads={geometry.threads} exceeds max_flat_workgroup_size")
        regions = [(KERNARG_ADDRESS, self.build_arguments(params_address, geometry), False)]
        for slot, span in enumerate(spans):
            if span.byte_count:
                regions.append((span.address, span.view_bytes(), slot in WRITABLE_SLOTS))
        with np.errstate(all="ignore"):
            for workgroup in product(*map(range, geometry.grid)):
                self.run_workgroup(Memory("global", regions), geometry, workgroup)


def poison_outputs(params_address, geometry, spans):
    for slot in WRITABLE_SLOTS:
        if spans[slot].byte_count:
            spans[slot].view_bytes().fill(POISON_BYTE)


class InterpreterDriver:
    """A Driver whose functions are callbacks into the interpreter."""

    api = _C.Api.HOST

    def __init__(self, build_code_object):
        self.build_code_object = build_code_object
        self.executed_mnemonics = set()
        self._references = []  # The launcher holds only the addresses of callbacks and errors.

    def create_host_kernel(self, function):
        @HostKernel
        def callback(params_address, geometry, spans):
            try:
                function(params_address, geometry.contents, spans[:SLOT_COUNT])
            except BaseException as error:  # ctypes would print it and report success.
                self._references.append(ctypes.create_string_buffer(repr(error).encode()))
                return ctypes.addressof(self._references[-1])
            return None

        self._references.append(callback)
        return ctypes.cast(callback, ctypes.c_void_p).value

    def load(self, source, shared_bytes):
        kernel = Kernel(self.build_code_object(source), self.executed_mnemonics)
        return self.create_host_kernel(kernel.launch)


@dataclass(frozen=True)
class InterpreterBackend(GpuBackend):
    def lower(self, problem, plan):
        function = self.driver.create_host_kernel(poison_outputs)
        poison = create_step(_C.Api.HOST, function, create_params(problem))
        program = super().lower(problem, plan)
        return program._replace(steps=[poison, *program.steps])
