// SPDX-License-Identifier: GPL-2.0
#include "guest_linux.h"
#include "insn_reader.h"

/**
 * epti_decode_insn() - Decode an instruction of the guest kernel
 * @space: the guest address space
 * @address: the instruction's guest-virtual address
 * @decoded: receives the instruction
 *
 * Gates may point into freed memory, so only executable supervisor pages are decoded.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true on success.
 */
bool epti_decode_insn(const struct epti_addr_space *space, u64 address, struct epti_insn *decoded)
{
	bool long_mode = epti_in_long_mode(space);
	u64 offset = address % EPTI_PAGE_SIZE;
	size_t length = sizeof(decoded->bytes);
	struct epti_walk walk;

	if (long_mode ? !epti_in_upper_half(address) : address < EPTI_PAGE_SIZE)
		return false;

	if (address - offset != decoded->page) {
		if (!epti_walk(space, address - offset, &walk) || walk.user || !walk.executable)
			return false;
		decoded->page = address - offset;
		decoded->page_gpa = walk.gpa;
	}

	if (offset + length > EPTI_PAGE_SIZE ||
	    !space->read(space->guest, decoded->page_gpa + offset, decoded->bytes, length))
		length = epti_read_virtual(space, address, decoded->bytes, length);
	if (insn_decode(&decoded->insn, decoded->bytes, length,
			long_mode ? INSN_MODE_64 : INSN_MODE_32))
		return false;

	decoded->address = address;
	decoded->next = address + decoded->insn.length;
	decoded->opcode = get_opcode(&decoded->insn);
	return true;
}

/**
 * epti_get_jump_target() - Get the destination of a direct or conditional jump
 * @decoded: the instruction
 *
 * From 4.14 to 4.19, Linux with KPTI handles SYSCALL in a per-CPU alias of its code, and
 * leaves the alias through a register.  The load of that register counts as a jump.
 *
 * Context: No lock is required.
 * Return: The guest-virtual address, or 0 for any other instruction.
 */
u64 epti_get_jump_target(const struct epti_insn *decoded)
{
	if (is_jmp(decoded->opcode) || is_jcc(decoded->opcode))
		return epti_get_branch_target(decoded);
	if (epti_linux_is_in_cpu_entry_area(decoded->address) && decoded->opcode == OP_MOV_IMM32 &&
	    X86_REX_W(epti_get_rex(decoded)) && X86_MODRM_MOD(decoded->insn.modrm.value) == 3)
		return (s64)decoded->insn.immediate.value;
	return 0;
}
